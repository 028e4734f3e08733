// The reducers, compiled for AVX2.
#if defined(__x86_64__)

// These come first, so that nothing shared with other files is compiled for this instruction set.
#include <cstring>
#include <type_traits>

#include "collectives/reduce.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2")
#endif

namespace symmem::collectives::avx2 {
constexpr std::size_t kVectorBytes = 32;
#include "collectives/reduce_kernels.inc"
}  // namespace symmem::collectives::avx2

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#endif

// The reducers, compiled for AVX-512.
#if defined(__x86_64__)

// These come first, so that nothing shared with other files is compiled for this instruction set.
#include <cstring>
#include <type_traits>

#include "collectives/reduce.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif

namespace symmem::collectives::avx512 {
constexpr std::size_t kVectorBytes = 64;
#include "collectives/reduce_kernels.inc"
}  // namespace symmem::collectives::avx512

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#endif

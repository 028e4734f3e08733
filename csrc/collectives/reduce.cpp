#include "collectives/reduce.hpp"

#include <cstring>
#include <type_traits>

namespace symmem::collectives {

namespace portable {
constexpr std::size_t kVectorBytes = 16;  // SSE2 and NEON, which every such processor has.
#include "collectives/reduce_kernels.inc"
}  // namespace portable

#if defined(__x86_64__)
bool avx2::supported() { return __builtin_cpu_supports("avx2"); }

bool avx512::supported() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

Reducer find_reducer(Scalar scalar, Reduction reduction) {
#if defined(__x86_64__)
  if (avx512::supported()) return avx512::find_reducer(scalar, reduction);
  if (avx2::supported()) return avx2::find_reducer(scalar, reduction);
#endif
  return portable::find_reducer(scalar, reduction);
}

}  // namespace symmem::collectives

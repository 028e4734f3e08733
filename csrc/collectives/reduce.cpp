#include "collectives/reduce.hpp"

#include <cstring>
#include <type_traits>

namespace symmem::collectives {

namespace portable {
constexpr std::size_t kVectorBytes = 16;  // SSE2 and NEON, which every such processor has.
#include "collectives/reduce_kernels.inc"

namespace {

template <class Format>
// NOLINTNEXTLINE(bugprone-sizeof-expression): most formats do not widen.
constexpr std::size_t kWidening = sizeof(typename Format::Wide) / sizeof(typename Format::Stored);

/// Folds `nbytes`, at most one vector's worth, at offset `at`.
template <class Format, Reduction R>
[[gnu::always_inline]] inline void fold_vector(const Fold& fold, std::size_t at,
                                               std::size_t nbytes) {
  constexpr std::size_t kWider = kWidening<Format>;
  const auto load = [&](const std::byte* input) {
    typename Format::Stored stored{};
    std::memcpy(&stored, input + at, nbytes);
    return Format::widen(stored);
  };
  const auto load_partial = [&](const std::byte* partial) {
    typename Format::Wide wide{};
    std::memcpy(&wide, partial + (at * kWider), nbytes * kWider);
    return wide;
  };
  const bool first_stage = fold.partials.empty();
  auto total = first_stage ? load(fold.inputs.front()) : load_partial(fold.partials.front());
  for (const std::byte* partial : fold.partials.subspan(first_stage ? 0 : 1))
    total = accumulate<R, typename Format::Element>(total, load_partial(partial));
  for (const std::byte* input : fold.inputs.subspan(first_stage ? 1 : 0))
    total = accumulate<R, typename Format::Element>(total, load(input));
  if (fold.total_inputs == 0) {
    std::memcpy(fold.out + (at * kWider), &total, nbytes * kWider);
    return;
  }
  const auto stored = finish<Format, R>(total, fold.total_inputs);
  std::memcpy(fold.out + at, &stored, nbytes);
}

template <class Format, Reduction R>
void fold(const Fold& given) {
  const Fold stage = given;  // A copy that no store can alias stays in registers.
  constexpr std::size_t kStep = sizeof(typename Format::Stored);
  std::size_t at = 0;
  for (; at + kStep <= stage.nbytes; at += kStep) fold_vector<Format, R>(stage, at, kStep);
  if (at < stage.nbytes) fold_vector<Format, R>(stage, at, stage.nbytes - at);
}

}  // namespace

Reducer find_reducer(Scalar scalar, Reduction reduction) {
  return choose_reducer<Float16>(scalar, reduction);
}

}  // namespace portable

// A network is slower than any instruction set, so there is only the portable form.
PartialReducer find_partial_reducer(Scalar scalar, Reduction reduction) {
  return portable::choose<portable::Float16, portable::BFloat16>(
      scalar, reduction, []<class Format, Reduction R>() {
        return PartialReducer{portable::fold<Format, R>, portable::kWidening<Format>};
      });
}

#if defined(__x86_64__)
// Every processor with AVX2 has F16C too.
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

// Elementwise reductions over several buffers, with vector code chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "collectives/reduction_kinds.hpp"

namespace symmem::collectives {

/// Combines `inputs` in their order and writes the result to each of `outputs`, which may be among
/// the inputs. 16-bit floats accumulate in float32 and are rounded once. Integers wrap, and their
/// average rounds toward zero. `min` and `max` keep a NaN.
using Reducer = void (*)(std::span<std::byte* const> outputs,
                         std::span<const std::byte* const> inputs, std::size_t nbytes);

/// Returns the fastest reducer that this processor runs, or null for a bitwise reduction of floats.
Reducer find_reducer(Scalar scalar, Reduction reduction);

/// One stage of a reduction whose inputs are not all in one place. It combines `partials` and then
/// `inputs`, each in their order, by a Reducer's rules.
struct Fold {
  /// The accumulators that earlier stages left.
  std::span<const std::byte* const> partials;
  std::span<const std::byte* const> inputs;
  std::size_t nbytes;  ///< Of each input.
  /// In the last stage, the number of inputs of all stages, and `out` gets the result. In any
  /// other, 0, and it gets the accumulators. A result may overwrite a partial or an input.
  std::size_t total_inputs;
  std::byte* out;
};

struct PartialReducer {
  void (*run)(const Fold& fold);
  std::size_t widening;  ///< An accumulator's size, over an element's.
};

/// The reduction must be one for which `find_reducer` finds a Reducer.
PartialReducer find_partial_reducer(Scalar scalar, Reduction reduction);

// `find_reducer` for each instruction set.
namespace portable {
Reducer find_reducer(Scalar scalar, Reduction reduction);
}
#if defined(__x86_64__)
namespace avx2 {
bool supported();
Reducer find_reducer(Scalar scalar, Reduction reduction);
}  // namespace avx2
namespace avx512 {
bool supported();
Reducer find_reducer(Scalar scalar, Reduction reduction);
}  // namespace avx512
#endif

}  // namespace symmem::collectives

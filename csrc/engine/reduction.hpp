// Which reductions each dtype has. The arithmetic is in collectives/reduce.hpp.
#pragma once

#include <array>
#include <string_view>

#include "collectives/reduce.hpp"
#include "engine/tensor.hpp"

namespace symmem::engine {

/// The names of the reductions, indexed by collectives::Reduction.
constexpr std::array<std::string_view, 8> kReductionNames{"sum", "avg",  "prod", "min",
                                                          "max", "band", "bor",  "bxor"};

constexpr std::string_view name_of(collectives::Reduction reduction) {
  return kReductionNames.at(static_cast<std::size_t>(reduction));
}

/// A reduction of one dtype.
struct Combiner {
  /// Throws `invalid_argument` if the dtype has no such reduction.
  Combiner(const ElementType& of, collectives::Reduction wanted);

  [[nodiscard]] collectives::PartialReducer partial_reducer() const;

  /// These give the type and the operation that the kernels use. A sum of bools becomes a maximum.
  [[nodiscard]] collectives::Scalar scalar() const;
  [[nodiscard]] collectives::Reduction arithmetic() const;

  const ElementType* type;
  collectives::Reduction reduction;
  collectives::Reducer reducer;
};

/// Multiplies each floating-point element of `data` by `factor`, which is one element.
void scale(std::span<std::byte> data, const ElementType& type, const std::byte* factor);

}  // namespace symmem::engine

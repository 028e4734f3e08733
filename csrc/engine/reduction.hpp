// Which reductions each dtype has. The arithmetic is in collectives/reduce.hpp.
#pragma once

#include <array>
#include <string_view>

#include "collectives/reduce.hpp"
#include "engine/tensor.hpp"

namespace symmem::engine {

/// By collectives::Reduction.
constexpr std::array<std::string_view, 8> kReductionNames{"sum", "avg",  "prod", "min",
                                                          "max", "band", "bor",  "bxor"};

constexpr std::string_view name_of(collectives::Reduction reduction) {
  return kReductionNames.at(static_cast<std::size_t>(reduction));
}

/// A reduction of one dtype.
struct Combiner {
  /// Throws `invalid_argument` if the dtype has no such reduction.
  Combiner(const ElementType& of, collectives::Reduction wanted);

  [[nodiscard]] collectives::Folder folder() const;

  /// What the arithmetic is done on, and how. For bools that is not always `reduction`.
  [[nodiscard]] collectives::Scalar scalar() const;
  [[nodiscard]] collectives::Reduction arithmetic() const;

  const ElementType* type;
  collectives::Reduction reduction;
  collectives::Reducer reducer;
};

/// Multiplies each floating-point element of `data` by `factor`, which is one element.
void scale(std::span<std::byte> data, const ElementType& type, const std::byte* factor);

}  // namespace symmem::engine

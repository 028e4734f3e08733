#include "engine/reduction.hpp"

#include <bit>
#include <optional>

#include "core/error.hpp"

namespace symmem::engine {
namespace {

using collectives::Reduction;
using collectives::Scalar;

std::optional<Scalar> scalar_of(const ElementType& type, Reduction reduction) {
  using enum Scalar;
  using Kind = ElementType::Kind;
  const auto of_size = [](std::size_t itemsize, std::array<Scalar, 4> by_size) {
    return by_size.at(static_cast<std::size_t>(std::countr_zero(itemsize)));
  };
  switch (type.kind) {
    case Kind::signed_integer:
      return of_size(type.itemsize, {i8, i16, i32, i64});
    case Kind::unsigned_integer:
      return of_size(type.itemsize, {u8, u16, u32, u64});
    case Kind::boolean:
      return reduction == Reduction::avg ? std::nullopt : std::optional(u8);
    case Kind::floating:
      return of_size(type.itemsize, {f16, f16, f32, f64});
    case Kind::bfloat:
      return bf16;
    case Kind::complex:
      if (reduction > Reduction::avg) return std::nullopt;
      return of_size(type.itemsize / 2, {f16, f16, f32, f64});
    default:
      return std::nullopt;
  }
}

/// A sum of bools is their "or", so that each stays 0 or 1.
Reduction arithmetic_of(const ElementType& type, Reduction reduction) {
  const bool any = type.kind == ElementType::Kind::boolean && reduction == Reduction::sum;
  return any ? Reduction::max : reduction;
}

collectives::Reducer reducer_of(const ElementType& type, Reduction reduction) {
  const std::optional<Scalar> scalar = scalar_of(type, reduction);
  if (const collectives::Reducer found =
          scalar ? collectives::find_reducer(*scalar, arithmetic_of(type, reduction)) : nullptr) {
    return found;
  }
  throw Error(ErrorKind::invalid_argument, "op \"", name_of(reduction), "\" cannot reduce ",
              type.name);
}

}  // namespace

Combiner::Combiner(const ElementType& of, Reduction wanted)
    : type(&of), reduction(wanted), reducer(reducer_of(of, wanted)) {}

collectives::PartialReducer Combiner::partial_reducer() const {
  return collectives::find_partial_reducer(scalar(), arithmetic());
}

// NOLINTNEXTLINE(*-optional-access): the constructor has found it.
Scalar Combiner::scalar() const { return *scalar_of(*type, reduction); }

Reduction Combiner::arithmetic() const { return arithmetic_of(*type, reduction); }

void scale(std::span<std::byte> data, const ElementType& type, const std::byte* factor) {
  const collectives::Reducer multiply = reducer_of(type, Reduction::prod);
  std::array<std::byte, 4096> factors;  // NOLINT(*-member-init)
  for (std::size_t at = 0; at < factors.size(); at += type.itemsize)
    std::memcpy(&factors[at], factor, type.itemsize);
  for (std::size_t at = 0; at < data.size(); at += factors.size()) {
    const std::array<const std::byte*, 2> inputs{&data[at], factors.data()};
    multiply(std::array{&data[at]}, inputs, std::min(factors.size(), data.size() - at));
  }
}

}  // namespace symmem::engine

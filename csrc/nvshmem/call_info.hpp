// A call's Signature, in the form in which kernels compare it.
#pragma once

#include <array>
#include <bit>

#include "core/collective.hpp"
#include "nvshmem/lane.hpp"

namespace symmem::nvshmem {

/// Every collective's name, dtype and reduction fits whole. A refusal has no name.
struct PackedSignature {
  std::array<char, 16> name{};
  std::array<char, 16> dtype{};
  std::array<char, 4> mode{};
  std::int32_t root = -1;
  std::uint64_t nbytes = 0;
};

inline CallInfo call_info_of(const Signature& signature) {
  PackedSignature packed{.root = signature.root.value_or(-1),
                         .nbytes = signature.nbytes.value_or(0)};
  signature.name.copy(packed.name.data(), packed.name.size());
  signature.dtype.copy(packed.dtype.data(), packed.dtype.size());
  signature.mode.copy(packed.mode.data(), packed.mode.size());
  return std::bit_cast<CallInfo>(packed);
}

/// Describes a packed call for an error message, as Signature::text does.
inline std::string text_of_call(const CallInfo& call) {
  const auto packed = std::bit_cast<PackedSignature>(call);
  const auto text = [](const auto& field) {
    return std::string_view(field.begin(), std::ranges::find(field, '\0'));
  };
  Signature signature{
      .name = text(packed.name), .dtype = text(packed.dtype), .mode = text(packed.mode)};
  if (signature.name.empty()) return "raised an error instead";
  if (!signature.dtype.empty()) signature.nbytes = packed.nbytes;
  if (packed.root >= 0) signature.root = packed.root;
  return signature.text();
}

}  // namespace symmem::nvshmem

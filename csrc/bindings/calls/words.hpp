// The words and flags of one-sided calls, and their values. All of it needs the GIL.
#pragma once

#include "bindings/memory/heaps.hpp"
#include "bindings/python/tensors.hpp"
#include "signals/word.hpp"

namespace symmem::bindings {

/// An aligned integer in this rank's symmetric memory, or in its signal pad.
struct Word {
  /// A flag has 64 bits, and a word 32 or 64.
  enum class Role : std::uint8_t { word, flag };

  /// Finds the word's rendezvous in `group`, which is null for a group that has never been used.
  Word(py::handle tensor, Role role, const Group* group) : Word(tensor, role, group, false) {}

  /// Finds the word's first rendezvous, in whichever group.
  Word(py::handle tensor, Role role) : Word(tensor, role, nullptr, true) {}

  [[nodiscard]] bool is_signed() const noexcept {
    return dtype->kind == engine::ElementType::Kind::signed_integer;
  }
  [[nodiscard]] const Mover& mover() const noexcept { return *DeviceHeap::of(place.lease).mover; }
  [[nodiscard]] std::size_t to_rank(py::handle peer) const;

  /// The bits of an argument that must fit the dtype. What is added to an unsigned word may also be
  /// negative.
  [[nodiscard]] std::uint64_t to_bits(py::handle value, const char* name, bool added = false) const;

  SymmetricAddress place;
  const Dtype* dtype = nullptr;

 private:
  Word(py::handle tensor, Role role, const Group* group, bool any_group);
};

}  // namespace symmem::bindings

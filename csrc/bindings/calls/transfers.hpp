// put and get. All of it needs the GIL.
#pragma once

#include "bindings/memory/handles.hpp"
#include "bindings/python/operands.hpp"

namespace symmem::bindings {

/// A copy between a local tensor and a peer's counterpart, whose arguments have been checked.
class Transfer {
 public:
  /// `hdl` is a symmem.Handle. `offset` is in elements, from the handle's own.
  Transfer(py::handle tensor, py::handle hdl, py::handle peer, py::handle offset, bool sending);

  [[nodiscard]] const Group& group() const noexcept { return *handle_.rendezvous(lease_).group; }
  [[nodiscard]] const Mover& mover() const noexcept { return *DeviceHeap::of(lease_).mover; }
  [[nodiscard]] std::size_t peer() const noexcept { return peer_; }

  void run() const;

 private:
  const bool sending_;
  const PlainTensor local_;
  const Handle& handle_;
  const std::size_t peer_;
  std::size_t start_;  // In bytes, from the allocation's start.
  Lease lease_;
};

}  // namespace symmem::bindings

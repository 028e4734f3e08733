// How data moves in a heap's memory. Whoever opens a heap supplies a Mover beside its Backend, so
// the bindings convert their arguments and make one call, whatever the device is.
#pragma once

#include "bindings/memory/groups.hpp"
#include "bindings/python/operands.hpp"
#include "capi/table.hpp"
#include "engine/operation.hpp"
#include "signals/word.hpp"

namespace symmem::bindings {

/// A put or a get, between a local tensor and a range of a peer's counterpart.
struct PeerCopy {
  bool sending = false;
  collectives::Operand local;
  const Lease& lease;  ///< The lease is on this rank's counterpart.
  const Rendezvous& joined;
  std::size_t peer = 0;
  std::size_t start = 0;  ///< In bytes, from the start of the allocation.
};

/// A barrier or a signal, on one channel of an allocation's signal pads.
struct PadSignal {
  capi::Signal kind;
  const Lease& lease;
  const Rendezvous& joined;
  std::int64_t channel;
  std::size_t peer;  ///< A barrier has none.

  template <class Pads>
  void make_on(Pads pads) const {
    if (kind == capi::Signal::barrier) return pads.barrier();
    kind == capi::Signal::put ? pads.put(peer) : pads.wait(peer);
  }
};

/// Each method is called with the GIL, and gives it up if it waits. A method may return once it has
/// queued its work on the device. Ranks are in the group, and have been checked.
class Mover {
 public:
  Mover() = default;
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  virtual ~Mover() = default;

  /// Throws unless this device's calls can take `tensor`, which has been `read`.
  virtual void check_operand(py::handle tensor, const PlainTensor& read,
                             const char* name) const = 0;

  /// A new tensor on this device. `like` is an operand of the call.
  [[nodiscard]] virtual ResultTensor make_result(const Dtype& dtype,
                                                 std::optional<std::int64_t> count,
                                                 py::handle like) const = 0;

  virtual void collective(const engine::Operation& operation, const GroupOwner& owner,
                          Seconds timeout) const = 0;
  virtual void copy(const PeerCopy& copy) const = 0;
  virtual void signal(const PadSignal& signal, Seconds timeout) const = 0;

  /// Makes an atomic update of the `size` bytes of a word on `peer`. `old` is a result's memory,
  /// which gets the old value, or null for a signal.
  virtual void update(const SymmetricAddress& word, std::size_t size, std::size_t peer,
                      const signals::Update& update, std::byte* old) const = 0;

  /// Throws if `update` would, so that a caller can find out before it sends anything else.
  virtual void check_update(const SymmetricAddress& /*word*/, std::size_t /*peer*/,
                            signals::Update::Kind /*kind*/) const {}

  /// Waits until this rank's own flag meets the condition.
  virtual void wait(const SymmetricAddress& flag, const signals::Condition& condition,
                    Seconds timeout) const = 0;

  /// The address at which a store reaches all counterparts, or null if there is none.
  [[nodiscard]] virtual void* multicast(const Rendezvous& /*joined*/, Seconds /*timeout*/) const {
    return nullptr;
  }
};

/// The mover for the CPU's heap and for ordinary CPU tensors.
const MoverRef& host_mover();

/// The mover for ordinary CUDA tensors. While NVSHMEM is not running, it refuses any with elements.
MoverRef cuda_mover();

}  // namespace symmem::bindings

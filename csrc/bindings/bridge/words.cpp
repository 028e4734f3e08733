// NVSHMEM's kind of signal, on the CPU: a 64-bit word that a peer sets to a value of its choice.
#include <pybind11/stl.h>

#include "bindings/bridge/bridge.hpp"
#include "bindings/memory/handles.hpp"
#include "bindings/memory/heaps.hpp"
#include "bindings/python/caller.hpp"
#include "host/backend.hpp"

namespace symmem::bindings {
namespace {

/// One word of a host allocation, in its data or its pad. The object lives for one call.
class SignalWord {
 public:
  SignalWord(const Handle& handle, std::size_t offset) : lease_(handle.lease()), offset_(offset) {
    mapping_ = dynamic_cast<const host::HostMapping*>(handle.rendezvous(lease_).mapping.get());
    const auto within = [offset](std::size_t first, std::size_t size) {
      return offset >= first && offset - first < size && size - (offset - first) >= kBytes;
    };
    if (!mapping_ || offset % kBytes != 0 ||
        !(within(0, lease_->nbytes) || within(lease_->pad_offset(), lease_->pad_size))) {
      throw Error(ErrorKind::invalid_argument,
                  "sigpad must begin with 8 aligned bytes of a symmetric CPU tensor or its pad");
    }
  }

  [[nodiscard]] const host::HostMapping& mapping() const noexcept { return *mapping_; }

  /// Sequentially consistent accesses publish the sender's earlier writes, and pair with a
  /// Doorbell.
  [[nodiscard]] std::atomic_ref<std::int64_t> on(std::size_t rank) const {
    return std::atomic_ref(*reinterpret_cast<std::int64_t*>(mapping_->buffers.at(rank) + offset_));
  }

 private:
  static constexpr std::size_t kBytes = sizeof(std::int64_t);

  Lease lease_;
  std::size_t offset_;
  const host::HostMapping* mapping_;
};

/// Any rendezvous of the allocation at `address` that reaches a rank of the world, and that rank's
/// place in its group.
std::optional<std::pair<Handle, int>> route(std::uintptr_t address, std::int64_t world_rank) {
  const Lease lease = DeviceHeap::find(pointer_to(address));
  if (!lease) return std::nullopt;
  for (const auto& joined : lease.heap().all_rendezvous(lease)) {
    const Group& group = *joined->group;
    if (group.closed()) continue;  // It may have counted its ranks in an earlier world.
    for (int rank = 0; rank < group.size(); ++rank) {
      if (group.world_rank(rank) == world_rank) return {{Handle(lease, *joined, group, 0), rank}};
    }
  }
  return std::nullopt;
}

void check_word(const Handle& handle, std::size_t offset) { const SignalWord word(handle, offset); }

void set_word(const Handle& handle, std::size_t offset, std::int64_t value, std::size_t receiver) {
  const SignalWord word(handle, offset);
  word.on(receiver).store(value);
  word.mapping().doorbell(receiver).ring();
}

void await_word(const Handle& handle, std::size_t offset, std::int64_t value, py::handle peer) {
  const std::size_t sender = handle.to_rank(peer, "peer");
  const auto rank = static_cast<std::size_t>(handle.rank);
  const SignalWord word(handle, offset);
  PythonCaller caller(handle.timeout);
  const auto failure = [&](ErrorKind kind, const auto&... what) {
    return Error(kind, "nvshmem_wait_for_signal(", value, ")", caller.at(), " failed on rank ",
                 rank, ": rank ", sender, what...);
  };
  bool done = false;
  const auto ready = [&] { return done = done || word.on(rank).load() == value; };
  const auto inspect = [&] {
    // Read these before polling, so that a sender that signals and then exits is not reported.
    const bool released = word.mapping().released_by(sender);
    const host::Peer* process = word.mapping().peer(sender);
    const bool dead = process && process->dead();
    if (ready()) return;
    if (dead) throw failure(ErrorKind::peer_lost, " exited or was killed");
    if (released) {
      throw failure(ErrorKind::stale_handle, " has released its counterpart of the tensor from ",
                    handle.site, ", so it will not answer");
    }
  };
  if (!word.mapping().doorbell(rank).wait(caller, ready, inspect)) {
    throw failure(ErrorKind::peer_timeout, " did not send it within ", handle.timeout.count(),
                  " s; the signal reads ", word.on(rank).load());
  }
}

}  // namespace

void bind_bridge_words(py::module_& module) {
  module.def("route", route);
  // Orders this thread's earlier writes before a plain store that a peer polls.
  module.def("fence", [] { std::atomic_thread_fence(std::memory_order_seq_cst); });
  module.def("check_word", check_word);
  module.def("set_word", set_word);
  module.def("await_word", await_word);
}

}  // namespace symmem::bindings

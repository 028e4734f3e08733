// What the race checker needs from the heaps: whose memory an address is, and an order for atomics.
// It sees the CPU's heap alone.
#include <pybind11/stl.h>

#include "bindings/calls/words.hpp"
#include "bindings/memory/handles.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/eager.hpp"
#include "signals/host_signals.hpp"
#include "signals/host_words.hpp"

namespace symmem::bindings {
namespace {

/// Names one rank's counterpart alike on all ranks: by its owner in the world, and its id there.
/// This rank's site and the pad's offset follow, for reports.
py::tuple buffer(const Lease& lease, int owner, AllocationId id) {
  return py::make_tuple(owner, id, to_str(lease->origin.site), lease->pad_offset());
}

py::tuple buffer(const Lease& lease, const Rendezvous& joined, std::size_t rank) {
  return buffer(lease, joined.group->world_rank(static_cast<int>(rank)), joined.counterparts[rank]);
}

/// Returns the buffer at `address` and the offset in it, or None. `own_rank` is a world rank.
py::object find(DeviceHeap& heap, std::uintptr_t address, int own_rank, bool may_be_a_peers) {
  if (const SymmetricAddress own = heap.place_of(pointer_to(address), nullptr); own.lease) {
    if (own.lease->internal) return py::none();
    return py::make_tuple(buffer(own.lease, own_rank, own.lease->id), own.offset);
  }
  const auto found = may_be_a_peers ? heap.counterpart_at(pointer_to(address)) : std::nullopt;
  if (!found) return py::none();
  return py::make_tuple(buffer(found->lease, *found->rendezvous, found->rank), found->offset);
}

/// Whether `find` might succeed for a tensor in `value`, which may be a list or a tuple. Most
/// operators have none, and this says so several times sooner than Python could.
// NOLINTNEXTLINE(misc-no-recursion): as deep as an operator's arguments are nested.
bool may_be_symmetric(DeviceHeap& heap, py::handle value) {
  if (py::isinstance<py::tuple>(value) || py::isinstance<py::list>(value)) {
    bool found = false;
    for (const py::handle each : value) found = found || may_be_symmetric(heap, each);
    return found;
  }
  if (!is_tensor(value)) return false;
  dlpack::Tensor described{};
  if (!is_exactly_tensor(value) || torch_api().describe(value.ptr(), &described) != 0) {
    PyErr_Clear();
    return true;
  }
  if (!described.data) return false;
  static PyObject* const storage = PyUnicode_InternFromString("untyped_storage");
  static PyObject* const resizable = PyUnicode_InternFromString("resizable");
  const std::byte* address = static_cast<std::byte*>(described.data) + described.byte_offset;
  return heap.place_of(address, nullptr).lease ||
         !value.attr(storage)().attr(resizable)().cast<bool>();
}

py::list counterparts(const Handle& handle) {
  const Lease lease = handle.lease();
  const Rendezvous& joined = handle.rendezvous(lease);
  py::list all;
  for (std::size_t rank = 0; rank < joined.counterparts.size(); ++rank)
    all.append(buffer(lease, joined, rank));
  return all;
}

/// The address of a word's counterpart on `peer`, or 0 on a GPU. `where` is a group or a Handle.
std::uintptr_t word_address(py::handle tensor, py::handle peer, py::handle where) {
  const auto group_of = [](const Handle& of) { return of.rendezvous(of.lease()).group.get(); };
  const Word word(tensor, Word::Role::word,
                  py::isinstance<Handle>(where) ? group_of(where.cast<const Handle&>())
                                                : group_if_known(where));
  if (DeviceHeap::of(word.place.lease).on_gpu) return 0;
  return number_of(word.place.rendezvous->mapping->buffers[word.to_rank(peer)] + word.place.offset);
}

/// Waits as `put_signal` or `wait_signal` would, and returns the address that it would then change.
std::uintptr_t await_signal(const Handle& handle, bool sending, py::handle rank, py::handle channel,
                            py::handle timeout_ms) {
  const std::size_t peer = handle.to_rank(rank, sending ? "dst_rank" : "src_rank");
  const std::int64_t number = to_integer(channel, "channel");
  PythonCaller caller(handle.to_timeout(timeout_ms));
  const Lease lease = handle.lease();
  signals::HostSignals pad(lease, handle.rendezvous(lease), number, caller);
  return number_of(sending ? pad.await_put(peer) : pad.await_wait(peer));
}

/// Holds, until `end`, the ticket lock of the process that owns an address, so that atomics there
/// have one order. Memory that has had no rendezvous needs no lock, and has no tickets.
class TicketLockGuard {
 public:
  TicketLockGuard(DeviceHeap& heap, std::uintptr_t address) {
    std::optional<Counterpart> found = find_shared(heap, pointer_to(address));
    if (!found) return;
    const auto& mapping = static_cast<const host::HostMapping&>(*found->rendezvous->mapping);
    host::TicketLock& ticket_lock = mapping.holder_table(found->rank).ticket_lock();
    PythonCaller caller(timeout_of(heap));
    const auto failure = [&](ErrorKind kind, const auto&... why) {
      return Error(kind, "the race checker could not order the atomic operation", caller.at(), ": ",
                   why...);
    };
    const auto inspect = [&] {
      if (const std::string lost = signals::lost_sharers(found->lease); !lost.empty())
        throw failure(ErrorKind::peer_lost, lost);
    };
    if (!ticket_lock.enter(caller, inspect)) {
      throw failure(ErrorKind::peer_timeout, "another rank's did not end within ",
                    caller.timeout().count(), " s");
    }
    ticket_lock_ = &ticket_lock;
    endpoint_ = mapping.endpoint_id(found->rank);
    lease_ = std::move(found->lease);
  }
  TicketLockGuard(const TicketLockGuard&) = delete;
  TicketLockGuard& operator=(const TicketLockGuard&) = delete;
  ~TicketLockGuard() { end(); }

  /// Returns the lock's owner, and this operation's place in that lock's order.
  std::optional<std::pair<host::EndpointId, std::uint64_t>> take_ticket() {
    if (!ticket_lock_) return std::nullopt;
    return std::pair(endpoint_, ticket_lock_->take_ticket());
  }

  void end() noexcept {
    host::TicketLock* const held = std::exchange(ticket_lock_, nullptr);
    if (held && !lease_.heap().inherited()) held->leave();
    lease_ = Lease();
  }

 private:
  static std::optional<Counterpart> find_shared(Heap& heap, const void* address) {
    SymmetricAddress own = heap.place_of(address, nullptr);
    if (!own.lease) return heap.counterpart_at(address);
    if (!own.rendezvous) return std::nullopt;
    const auto rank = static_cast<std::size_t>(own.rendezvous->group->rank());
    return Counterpart{std::move(own.lease), own.rendezvous, rank, own.offset};
  }

  Lease lease_;  // It keeps the ticket lock mapped.
  host::TicketLock* ticket_lock_ = nullptr;
  host::EndpointId endpoint_ = 0;
};

}  // namespace

void bind_races(py::module_& module) {
  py::module_ races = module.def_submodule("races");
  races.def("find", find);
  races.def("may_be_symmetric", may_be_symmetric);
  races.def("counterparts", counterparts);
  races.def("word_address", word_address);
  races.def("await_signal", await_signal);
  py::class_<TicketLockGuard>(races, "TicketLockGuard")
      .def(py::init<DeviceHeap&, std::uintptr_t>())
      .def("take_ticket", &TicketLockGuard::take_ticket)
      .def("end", &TicketLockGuard::end);
}

}  // namespace symmem::bindings

// The C function table through which the bridge reaches the heaps. Whatever may fail goes through
// symmem/_bridge/hooks.py, and so takes the same path as symmem's own API.
#include "bindings/bridge.hpp"

#include <pthread.h>
#include <pybind11/stl.h>

#include "bindings/caller.hpp"
#include "bindings/groups.hpp"
#include "bindings/handles.hpp"
#include "bindings/heaps.hpp"
#include "bindings/thread_state.hpp"
#include "capi/table.hpp"

namespace symmem::bindings {
namespace {

using capi::Failure;
using capi::Signal;

/// symmem._bridge.hooks. The reference is never dropped.
py::handle hooks;

/// The leases of torch's tensors, whose deleter is given only an address.
class TorchAllocations {
 public:
  /// Never destroyed: tensors can outlive static destructors.
  static TorchAllocations& get() {
    static TorchAllocations* const allocations = [] {
      // A forked child drops inherited tensors, so it must not inherit the mutex locked.
      const auto unlock = [] { get().mutex_.unlock(); };
      ::pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
      return new TorchAllocations;
    }();
    return *allocations;
  }

  void add(Lease lease, std::optional<std::string> group) {
    const void* data = lease.data();
    const std::scoped_lock lock(mutex_);
    held_.insert_or_assign(data, Held{std::move(lease), std::move(group)});
  }

  void remove(const void* data) noexcept {
    std::unique_lock lock(mutex_);
    const auto last = held_.extract(data);
    lock.unlock();  // Returning pages may take a while.
  }

  bool has(const void* data) {
    const std::scoped_lock lock(mutex_);
    return held_.contains(data);
  }

  /// The group that was named when the allocation was made.
  std::optional<std::string> group_of(const void* data) {
    const std::scoped_lock lock(mutex_);
    const auto found = held_.find(data);
    return found == held_.end() ? std::nullopt : found->second.group;
  }

 private:
  struct Held {
    Lease lease;
    std::optional<std::string> group;
  };

  std::mutex mutex_;
  std::unordered_map<const void*, Held> held_;
};

/// What is behind one of torch's handles. It holds no Python object, so it may end without the GIL.
struct TorchHandle : capi::Membership {
  TorchHandle(const Handle& native, std::shared_ptr<Group> of, bool padless)
      : Membership{},
        handle(native),
        lease(native.lease()),
        members(std::move(of)),
        padless_barrier(padless) {
    const Mapping& mapping = *handle.rendezvous(lease).mapping;
    const dlpack::Device device = DeviceHeap::of(lease).dlpack_device;
    for (int each = 0; each < members->size(); ++each) ranks.push_back(members->world_rank(each));
    allocation = handle.id;
    group = members.get();
    rank = handle.rank;
    world_size = handle.world_size;
    device_index = device.type == dlpack::Device::kCpu ? -1 : device.index;
    buffer_size = handle.buffer_size;
    offset = handle.offset;
    world_ranks = ranks.data();
    buffers = reinterpret_cast<void* const*>(mapping.buffers.data());
    pads = reinterpret_cast<void* const*>(mapping.pads.data());
    buffers_on_device = static_cast<void**>(const_cast<void*>(mapping.buffers_on_device));
    pads_on_device = static_cast<void**>(const_cast<void*>(mapping.pads_on_device));
    multicast = mapping.multicast;
  }

  const Handle handle;
  const Lease lease;
  const std::shared_ptr<Group> members;
  const bool padless_barrier;
  std::vector<int> ranks;
};

const TorchHandle& handle_of(const capi::Membership* membership) {
  return *static_cast<const TorchHandle*>(membership);
}

/// Runs `step` under the GIL, and turns what it throws into a Python exception.
template <class Step>
Failure attempt(const Step& step) {
  const Gil gil;
  try {
    step();
    return nullptr;
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
  }
  const py::error_already_set raised;
  if (raised.trace()) PyException_SetTraceback(raised.value().ptr(), raised.trace().ptr());
  return raised.value().inc_ref().ptr();
}

Failure allocate(const char* device_type, int device_index, std::size_t nbytes,
                 std::size_t pad_size, const char* group, void** data) {
  return attempt([&] {
    *data = PyLong_AsVoidPtr(
        hooks.attr("allocate")(device_type, device_index, nbytes, pad_size, group).ptr());
  });
}

/// Allocates for torch, and returns the address. The table's `release` undoes it.
std::uintptr_t hold(DeviceHeap& heap, std::size_t nbytes, std::size_t pad_size,
                    const GroupOwner* world, std::optional<std::string> group) {
  // torch tells its allocator neither the shape nor the dtype.
  const std::array shape{static_cast<std::int64_t>(nbytes)};
  AllocationRequest request = make_request(heap, nbytes, "uint8", shape);
  request.pad_size = pad_size;
  Lease lease = heap.allocate_for_python(std::move(request), world);
  const auto address = reinterpret_cast<std::uintptr_t>(lease.data());
  TorchAllocations::get().add(std::move(lease), std::move(group));
  return address;
}

void release(void* data) noexcept { TorchAllocations::get().remove(data); }

std::int64_t size_at(const void* address) noexcept {
  const Lease lease = DeviceHeap::find(address);
  return lease ? static_cast<std::int64_t>(lease->nbytes) : -1;
}

Failure rendezvous(const void* address, const char* group, const capi::Membership** joined) {
  const Lease lease = DeviceHeap::find(address);
  if (!lease) return nullptr;
  return attempt([&] {
    const std::optional<std::string> name =
        group ? group : TorchAllocations::get().group_of(lease.data());
    const py::tuple found =
        hooks.attr("rendezvous")(reinterpret_cast<std::uintptr_t>(address), name);
    *joined = new TorchHandle(found[0].cast<const Handle&>(),
                              found[1].cast<const GroupOwner&>().group, found[2].cast<bool>());
  });
}

void drop(const capi::Membership* membership) noexcept { delete &handle_of(membership); }

Failure check(const capi::Membership* membership, std::size_t pad_size) {
  const Handle& handle = handle_of(membership).handle;
  if (!handle.heap->inherited() && pad_size <= handle.pad_size) return nullptr;
  return attempt([&] {
    const Lease unless_inherited = handle.lease();
    throw Error(ErrorKind::invalid_argument, "torch's signal pad size is ", pad_size,
                " bytes, but the tensor allocated at ", handle.site, " has a pad of ",
                handle.pad_size, "; call set_signal_pad_size before allocating");
  });
}

/// A barrier as a round of the group, which can clash with no other group's use of the pad.
void barrier_without_pad(const TorchHandle& joined, int channel, std::size_t timeout_ms) {
  const Handle& handle = joined.handle;
  const Lease unless_inherited = handle.lease();
  const std::size_t channels = handle.pad_size / sizeof(std::uint32_t) / joined.ranks.size();
  const std::string mode = cat("channel ", channel);
  PythonCaller caller(handle.to_timeout(py::int_(timeout_ms)));
  Collective collective(*joined.members, {.name = "barrier", .mode = mode}, caller);
  if (channel < 0 || static_cast<std::size_t>(channel) >= channels) {
    collective.refuse(Error(ErrorKind::invalid_argument, mode,
                            " is outside the signal pad, which holds ", channels, " channels"));
  }
  collective.round();
}

Failure signal(const capi::Membership* membership, Signal kind, int peer, int channel,
               std::size_t timeout_ms) {
  const TorchHandle& joined = handle_of(membership);
  return attempt([&] {
    if (kind == Signal::barrier && joined.padless_barrier) {
      barrier_without_pad(joined, channel, timeout_ms);
      hooks.attr("note")(joined.handle.id);
      return;
    }
    const py::object handle = hooks.attr("Handle")(Handle(joined.handle));
    if (kind == Signal::barrier) {
      handle.attr("barrier")(channel, timeout_ms);
    } else {
      handle.attr(kind == Signal::put ? "put_signal" : "wait_signal")(peer, channel, timeout_ms);
    }
  });
}

constexpr capi::Table kTable{
    capi::Table::kVersion, allocate, release, size_at, rendezvous, drop, check, signal};

}  // namespace

void bind_bridge(py::module_& module) {
  py::module_ bridge = module.def_submodule("bridge");
  bridge.def("table", [](py::module_ given) {
    hooks = given.release();
    TorchAllocations::get();  // Made here, since a release must not allocate.
    return reinterpret_cast<std::uintptr_t>(&kTable);
  });
  bridge.def("hold", hold);
  bridge.def("holds", [](std::uintptr_t address) {
    return TorchAllocations::get().has(reinterpret_cast<const void*>(address));
  });
  bind_bridge_words(bridge);
}

}  // namespace symmem::bindings

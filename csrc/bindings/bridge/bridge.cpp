// The C function table through which the bridge reaches the heaps. Whatever may fail goes through
// the hooks that Python hands to `table`, and so takes the same path as symmem's own API.
#include "bindings/bridge/bridge.hpp"

#include <pybind11/stl.h>

#include "bindings/memory/groups.hpp"
#include "bindings/memory/handles.hpp"
#include "bindings/memory/heaps.hpp"
#include "bindings/memory/thread_state.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/operands.hpp"
#include "capi/table.hpp"

namespace symmem::bindings {
namespace {

using capi::OwnedException;
using capi::Signal;

/// The object that Python gave to `table`. The reference is never dropped.
py::handle hooks;

/// What symmem keeps for a tensor that torch allocated, whose deleter is given only an address.
struct TorchAllocation {
  Lease lease;
  std::optional<std::string> group;  ///< The group that was named at the allocation.
  std::shared_ptr<Labels> labels;    ///< They are unshared, so may change. The GIL guards them.
};

/// torch's allocations, by address. `fork_mutex()` guards them, since a forked child drops the
/// tensors that it inherits. The map is never destroyed, as tensors can outlive static destructors.
std::unordered_map<const void*, TorchAllocation>* torch_allocations = nullptr;

/// A copy of one member of the TorchAllocation at `data`; empty if there is none.
template <class Member>
Member torch_allocation(const void* data, Member TorchAllocation::* member) {
  const std::scoped_lock lock(fork_mutex());
  const auto found = torch_allocations->find(data);
  return found == torch_allocations->end() ? Member{} : found->second.*member;
}

/// What is behind one of torch's handles. It holds no Python object, so it may end without the GIL.
struct TorchHandle : capi::HandleInfo {
  TorchHandle(const Handle& native, std::shared_ptr<Group> of, bool padless)
      : HandleInfo{},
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
  }

  const Handle handle;
  const Lease lease;
  const std::shared_ptr<Group> members;
  const bool padless_barrier;
  std::vector<int> ranks;
};

const TorchHandle& handle_of(const capi::HandleInfo* info) {
  return *static_cast<const TorchHandle*>(info);
}

/// Runs `step` under the GIL, and turns what it throws into a Python exception.
template <class Step>
OwnedException attempt(const Step& step) {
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

OwnedException allocate(const char* device_type, int device_index, std::size_t nbytes,
                        std::size_t pad_size, const char* group, void** data) {
  return attempt([&] {
    *data = PyLong_AsVoidPtr(
        hooks.attr("allocate")(device_type, device_index, nbytes, pad_size, group).ptr());
  });
}

/// Allocates for torch, and returns the address. The table's `release` undoes it.
std::uintptr_t allocate_for_torch(DeviceHeap& heap, std::size_t nbytes, std::size_t pad_size,
                                  const GroupOwner* world, std::optional<std::string> group) {
  // torch tells its allocator neither the shape nor the dtype.
  const std::array shape{static_cast<std::int64_t>(nbytes)};
  AllocationRequest request = make_request(heap, nbytes, "uint8", shape);
  request.pad_size = pad_size;
  std::shared_ptr<Labels> labels = own_labels(request);
  Lease lease = heap.allocate_for_python(std::move(request), world);
  return reinterpret_cast<std::uintptr_t>(
      hand_to_torch(std::move(lease), std::move(labels), std::move(group)));
}

/// Finds symmem's handle behind one of torch's, by that handle's own buffer and its array of
/// pointers. There is none if torch's handle comes from another allocator.
std::optional<Handle> handle_behind(std::uintptr_t buffer, std::uintptr_t buffers_on_device,
                                    std::size_t offset) {
  const Lease lease = DeviceHeap::find(pointer_to(buffer));
  if (!lease) return std::nullopt;
  for (const auto& joined : lease.heap().all_rendezvous(lease)) {
    if (joined->mapping->buffers_on_device == pointer_to(buffers_on_device))
      return Handle(lease, *joined, *joined->group, offset);
  }
  return std::nullopt;
}

bool release_if_ours(void* data) noexcept {
  std::unique_lock lock(fork_mutex());
  const auto released = torch_allocations->extract(data);
  lock.unlock();  // The lease ends after this, and takes the heap's mutex.
  return !released.empty();
}

void release(void* data) noexcept { release_if_ours(data); }

std::int64_t size_at(const void* address) noexcept {
  const Lease lease = DeviceHeap::find(address);
  return lease ? static_cast<std::int64_t>(lease->nbytes) : -1;
}

OwnedException rendezvous(const void* address, const char* group, const capi::HandleInfo** joined) {
  const Lease lease = DeviceHeap::find(address);
  if (!lease) return nullptr;
  return attempt([&] {
    const std::optional<std::string> name =
        group ? group : torch_allocation(lease.data(), &TorchAllocation::group);
    const py::tuple found =
        hooks.attr("rendezvous")(reinterpret_cast<std::uintptr_t>(address), name);
    *joined = new TorchHandle(found[0].cast<const Handle&>(),
                              found[1].cast<const GroupOwner&>().group, found[2].cast<bool>());
  });
}

void drop(const capi::HandleInfo* info) noexcept { delete &handle_of(info); }

OwnedException check(const capi::HandleInfo* info, std::size_t pad_size) {
  const Handle& handle = handle_of(info).handle;
  const bool is_stale =
      handle.heap->inherited() || handle.rendezvous(handle_of(info).lease).retired;
  if (!is_stale && pad_size <= handle.pad_size) return nullptr;
  return attempt([&] {
    const Lease unless_stale = handle.lease();
    throw Error(ErrorKind::invalid_argument, "torch's signal pad size is ", pad_size,
                " bytes, but the tensor allocated at ", handle.site, " has a pad of ",
                handle.pad_size, "; call set_signal_pad_size before allocating");
  });
}

/// A barrier as a round of the group, which can clash with no other group's use of the pad.
void barrier_without_pad(const Handle& handle, int channel, py::handle timeout_ms) {
  const Lease lease = handle.lease();
  const std::shared_ptr<Group> members = handle.rendezvous(lease).group;
  const std::size_t channels =
      handle.pad_size / sizeof(std::uint32_t) / static_cast<std::size_t>(handle.world_size);
  const std::string mode = cat("channel ", channel);
  PythonCaller caller(handle.to_timeout(timeout_ms));
  Collective collective(*members, {.name = "barrier", .mode = mode}, caller);
  if (channel < 0 || static_cast<std::size_t>(channel) >= channels) {
    collective.refuse(Error(ErrorKind::invalid_argument, mode,
                            " is outside the signal pad, which holds ", channels, " channels"));
  }
  collective.round();
}

OwnedException signal(const capi::HandleInfo* info, Signal kind, int peer, int channel,
                      std::size_t timeout_ms) {
  const TorchHandle& joined = handle_of(info);
  return attempt([&] {
    if (kind == Signal::barrier && joined.padless_barrier) {
      hooks.attr("barrier_without_pad")(Handle(joined.handle), channel, timeout_ms);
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

OwnedException multicast(const capi::HandleInfo* info, void** address) {
  return attempt([&] { *address = handle_of(info).handle.multicast(); });
}

constexpr capi::Table kTable{capi::Table::kVersion,
                             allocate,
                             allocate_captured,
                             note_site,
                             release,
                             release_if_ours,
                             size_at,
                             rendezvous,
                             drop,
                             check,
                             signal,
                             multicast};

}  // namespace

std::shared_ptr<Labels> own_labels(AllocationRequest& request) {
  auto labels = std::make_shared<Labels>(request.origin.labels ? *request.origin.labels : Labels{});
  request.origin.labels = labels;
  return labels;
}

void* hand_to_torch(Lease lease, std::shared_ptr<Labels> labels, std::optional<std::string> group) {
  void* data = lease.data();
  TorchAllocation allocation{std::move(lease), std::move(group), std::move(labels)};
  const std::scoped_lock lock(fork_mutex());
  // This swaps, so that no lease can end under the lock.
  std::swap((*torch_allocations)[data], allocation);
  return data;
}

void bind_bridge(py::module_& module) {
  torch_allocations = new std::unordered_map<const void*, TorchAllocation>;
  py::module_ bridge = module.def_submodule("bridge");
  bridge.def("table", [](py::module_ given) {
    hooks = given.release();
    return reinterpret_cast<std::uintptr_t>(&kTable);
  });
  bridge.def("allocate", allocate_for_torch);
  bridge.def("barrier_without_pad", barrier_without_pad);
  bridge.def("contains", [](std::uintptr_t address) {
    return torch_allocation(pointer_to(address), &TorchAllocation::labels) != nullptr;
  });
  bridge.def("mark_persistent", [](std::uintptr_t address) {
    const auto labels = torch_allocation(pointer_to(address), &TorchAllocation::labels);
    if (labels) labels->persistent = true;
  });
  bridge.def("check_bounds", [](py::handle tensor, const char* name) {
    std::ignore = read_cpu_tensor(tensor, name);
  });
  bridge.def("handle_behind", handle_behind);
  bind_bridge_capture(bridge);
  bind_bridge_elements(bridge);
  bind_bridge_words(bridge);
}

}  // namespace symmem::bindings

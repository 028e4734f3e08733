#include "bindings/memory/heaps.hpp"

#include <pybind11/stl.h>

#include "bindings/gpu/gpu.hpp"
#include "bindings/memory/groups.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/errors.hpp"

namespace symmem::bindings {

DeviceHeap* DeviceHeap::create(std::string name, dlpack::Device device) {
  auto* heap = new DeviceHeap(std::move(name), device, newest.load(std::memory_order_acquire));
  newest.store(heap, std::memory_order_release);
  return heap;
}

Lease DeviceHeap::find(const void* address) {
  for (DeviceHeap* heap = newest.load(std::memory_order_acquire); heap; heap = heap->older_) {
    if (Lease lease = heap->lease_at(address)) return lease;
  }
  return {};
}

SymmetricAddress DeviceHeap::find_place(const void* address, const Group* group) {
  for (DeviceHeap* heap = newest.load(std::memory_order_acquire); heap; heap = heap->older_) {
    if (SymmetricAddress place = heap->place_of(address, group); place.lease) return place;
  }
  return {};
}

bool DeviceHeap::any_inherited() noexcept {
  for (const DeviceHeap* heap = newest.load(std::memory_order_acquire); heap; heap = heap->older_) {
    if (heap->inherited()) return true;
  }
  return false;
}

std::shared_ptr<const Gpu> DeviceHeap::running_gpu() {
  for (const DeviceHeap* heap = newest.load(std::memory_order_acquire); heap; heap = heap->older_) {
    if (heap->gpu && !heap->inherited()) return heap->gpu;
  }
  return nullptr;
}

Lease DeviceHeap::allocate_for_python(AllocationRequest request, const GroupOwner* world) {
  PythonCaller caller(world ? timeout_of(*this) : Seconds::zero());
  return world ? allocate(std::move(request), world->group, caller)
               : allocate(std::move(request), caller);
}

Seconds timeout_of(const Heap& heap) { return heap.options().value_or(HeapOptions{}).timeout; }

namespace {

/// Python's function for `default_timeout`. The reference is never dropped.
py::handle default_timeout_source;

/// Makes a getter for the sites of a Snapshot's pins that have this kind of holder.
auto sites_of(PinRecord::HolderKind holder) {
  return [holder](const Snapshot& of) {
    py::list sites;
    for (const PinRecord& pin : of.pins) {
      if (pin.holder == holder) sites.append(to_str(pin.site));
    }
    return sites;
  };
}

void bind_figures(py::module_& module) {
  py::class_<Stats>(module, "Stats")
      .def_readonly("active_allocations", &Stats::active_allocations)
      .def_readonly("pending_allocations", &Stats::pending_allocations)
      .def_readonly("active_bytes", &Stats::active_bytes)
      .def_readonly("peak_active_bytes", &Stats::peak_active_bytes)
      .def_readonly("pending_bytes", &Stats::pending_bytes)
      .def_readonly("cached_bytes", &Stats::cached_bytes)
      .def_readonly("internal_bytes", &Stats::internal_bytes)
      .def_readonly("reserved_bytes", &Stats::reserved_bytes)
      .def_readonly("peak_reserved_bytes", &Stats::peak_reserved_bytes)
      .def_readonly("heap_bytes", &Stats::heap_bytes);

  static constexpr std::array kStates{"active", "pending", "cached", "freed"};
  const auto labels = [](const Snapshot& of) {
    return of.origin.labels ? *of.origin.labels : Labels{};
  };
  py::class_<Snapshot>(module, "Snapshot")
      .def_readonly("id", &Snapshot::id)
      .def_readonly("nbytes", &Snapshot::nbytes)
      .def_readonly("leases", &Snapshot::leases)
      .def_readonly("pool", &Snapshot::pool)
      .def_readonly("holders", &Snapshot::holders)
      .def_readonly("was_lent", &Snapshot::was_lent)
      .def_readonly("children", &Snapshot::children)
      .def_readonly("only_children", &Snapshot::only_children)
      .def_property_readonly("works", sites_of(PinRecord::HolderKind::work))
      .def_property_readonly("graphs", sites_of(PinRecord::HolderKind::graph))
      .def_property_readonly(
          "state",
          [](const Snapshot& of) { return kStates.at(static_cast<std::size_t>(of.state)); })
      .def_property_readonly("address", [](const Snapshot& of) { return number_of(of.address); })
      .def_property_readonly("site", [](const Snapshot& of) { return to_str(of.origin.site); })
      .def_property_readonly("dtype", [](const Snapshot& of) { return of.origin.dtype; })
      .def_property_readonly("shape", [](const Snapshot& of) { return of.origin.shape; })
      .def_property_readonly("phase", [=](const Snapshot& of) { return to_str(labels(of).phase); })
      .def_property_readonly("stack", [=](const Snapshot& of) { return to_str(labels(of).stack); })
      .def_property_readonly("persistent",
                             [=](const Snapshot& of) { return labels(of).persistent; });
}

}  // namespace

Seconds default_timeout() { return Seconds(default_timeout_source().cast<double>()); }

void bind_heaps(py::module_& module) {
  bind_figures(module);
  module.def("set_default_timeout",
             [](py::function source) { default_timeout_source = source.release(); });

  py::class_<HeapOptions>(module, "HeapOptions")
      .def(py::init([](std::size_t limit, double timeout, bool collective) {
        return HeapOptions{limit, Seconds(timeout), collective};
      }))
      .def_readonly("limit", &HeapOptions::limit)
      .def_property_readonly("timeout", [](const HeapOptions& of) { return of.timeout.count(); })
      .def_readonly("collective", &HeapOptions::collective);

  py::class_<DeviceHeap, std::unique_ptr<DeviceHeap, py::nodelete>>(module, "Heap")
      .def(py::init([](std::string name, std::int32_t dlpack_type, std::int32_t dlpack_index) {
        return DeviceHeap::create(std::move(name), {dlpack_type, dlpack_index});
      }))
      .def_property_readonly("device", &Heap::device)
      .def_property_readonly("options", &Heap::options)
      .def("close",
           [](DeviceHeap& heap, bool together) {
             {
               PythonCaller caller(timeout_of(heap));
               caller.will_block();
               heap.close(together);
             }
             heap.mover = heap.gpu = nullptr;
           })
      .def("bound_elsewhere",
           [](const DeviceHeap& heap, const GroupOwner& world) {
             return heap.bound_elsewhere(*world.group);
           })
      .def("collect",
           [](DeviceHeap& heap, const GroupOwner& world, double timeout) {
             PythonCaller caller{Seconds(timeout)};
             heap.collect(world.group, caller);
           })
      .def("retire_rendezvous",
           [](DeviceHeap& heap, const GroupOwner* group) {
             heap.retire_rendezvous(group ? group->group.get() : nullptr);
           })
      .def("leave_world", &Heap::leave_world)
      .def("active_allocations", &Heap::active_allocations)
      .def("stats", &Heap::stats)
      .def("snapshot", &Heap::snapshot)
      .def("released_at",
           [](const DeviceHeap& heap, std::uintptr_t address) {
             return text_or_none(heap.released_at(pointer_to(address)));
           })
      .def("reset_peaks", &Heap::reset_peaks);

  py::class_<MemPool>(module, "MemPool")
      .def(py::init([](DeviceHeap& heap) { return std::make_unique<MemPool>(heap); }))
      .def_property_readonly("id", &MemPool::id)
      .def("empty_cache", &MemPool::empty_cache);

  module.def("locate", [](std::uintptr_t address) -> std::optional<Snapshot> {
    const Lease lease = DeviceHeap::find(pointer_to(address));
    if (!lease) return std::nullopt;
    Snapshot snapshot = lease.heap().snapshot_of(lease);
    --snapshot.leases;  // The lease that was taken just above does not count.
    return snapshot;
  });
}

}  // namespace symmem::bindings

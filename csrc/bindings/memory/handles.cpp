#include "bindings/memory/handles.hpp"

#include <pybind11/stl.h>

#include "bindings/memory/groups.hpp"
#include "bindings/memory/heaps.hpp"
#include "bindings/movers/mover.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/errors.hpp"
#include "bindings/python/tensors.hpp"

namespace symmem::bindings {

Handle::Handle(const Lease& lease, const Rendezvous& joined, const Group& group,
               std::size_t view_offset)
    : heap(&lease.heap()),
      id(lease->id),
      site(lease->origin.site),
      rank(group.rank()),
      world_size(group.size()),
      buffer_size(lease->nbytes),
      pad_size(lease->pad_size),
      offset(view_offset),
      timeout(timeout_of(*heap)),
      rendezvous_(&joined),
      weak_rendezvous_(joined.weak_from_this()) {}

Lease Handle::lease() const {
  if (Lease lease = heap->lease(id)) {
    std::shared_ptr<const Rendezvous> joined = weak_rendezvous_.lock();
    if (!joined || joined->retired) throw Rendezvous::retired_error();
    lease.keep(std::move(joined));
    return lease;
  }
  throw Error(ErrorKind::stale_handle, "the tensor allocated at ", site,
              heap->inherited()
                  ? " belongs to the parent of this forked process"
                  : " has been released; a handle does not keep it alive, so keep the tensor");
}

bool Handle::is_valid() const {
  const Lease lease = heap->lease(id);
  const std::shared_ptr<const Rendezvous> joined = lease ? weak_rendezvous_.lock() : nullptr;
  return joined && !joined->retired;
}

std::size_t Handle::to_rank(py::handle value, const char* name) const {
  return bindings::to_rank(value, name, static_cast<std::size_t>(world_size));
}

Seconds Handle::to_timeout(py::handle milliseconds) const {
  const std::int64_t number = to_integer(milliseconds, "timeout_ms");
  if (number < 0) throw Error(ErrorKind::invalid_argument, "timeout_ms is negative: ", number);
  return number == 0 ? timeout : Seconds(static_cast<double>(number) / 1000);
}

void* Handle::multicast() const {
  const Lease active = lease();
  return DeviceHeap::of(active).mover->multicast(rendezvous(active), timeout);
}

namespace {

/// Runs a rendezvous, unless no allocation is at `storage`. `offset` is in bytes from there.
std::optional<Handle> make_handle(std::uintptr_t storage, std::size_t offset,
                                  const GroupOwner& owner) {
  const Lease lease = DeviceHeap::find(pointer_to(storage));
  if (!lease) return std::nullopt;
  PythonCaller caller(timeout_of(lease.heap()));
  const auto joined = lease.heap().rendezvous(lease, owner.group, caller);
  return Handle(lease, *joined, *owner.group, storage - number_of(lease.data()) + offset);
}

/// A handle for each rendezvous that the allocation at `storage` has had. The call is local.
std::vector<Handle> handles_at(std::uintptr_t storage) {
  std::vector<Handle> handles;
  if (const Lease lease = DeviceHeap::find(pointer_to(storage))) {
    for (const auto& joined : lease.heap().all_rendezvous(lease))
      handles.emplace_back(lease, *joined, *joined->group, 0);
  }
  return handles;
}

/// A tensor over a rank's buffer or pad. `offset` is in bytes.
py::object view(const Handle& handle, bool of_pad, std::size_t rank,
                const std::vector<std::int64_t>& shape, py::handle torch_dtype,
                std::size_t offset) {
  Lease lease = handle.lease();
  const Dtype* dtype = find_dtype(torch_dtype);
  const std::optional<std::size_t> nbytes = dtype ? bytes_in(shape, dtype->itemsize) : std::nullopt;
  if (!nbytes) throw Error(ErrorKind::invalid_argument, "sizes or dtype is not valid");
  const std::size_t extent = of_pad ? handle.pad_size : handle.buffer_size;
  if (offset > extent || *nbytes > extent - offset) {
    throw Error(ErrorKind::invalid_argument, "sizes and storage_offset ask for bytes ", offset,
                " to ", offset + *nbytes, ", but the ", of_pad ? "signal pad" : "buffer", " has ",
                extent);
  }
  const Mapping& mapping = *handle.rendezvous(lease).mapping;
  std::byte* base = (of_pad ? mapping.pads : mapping.buffers).at(rank);
  handle.rendezvous(lease).check_reaches(rank);
  if (!base) {
    throw Error(ErrorKind::invalid_argument, "rank ", rank, " is reached only over the network, ",
                "so its memory has no address here; use put and get");
  }
  // A view of this rank's own memory must not keep the peers' after a recovery.
  if (std::cmp_equal(rank, handle.rank)) lease.keep(nullptr);
  return make_tensor(std::move(lease), base + offset, shape, *dtype);
}

auto pointers(std::vector<std::byte*> Mapping::* member) {
  return [member](const Handle& handle) {
    const Lease lease = handle.lease();
    std::vector<std::uintptr_t> numbers;
    for (const std::byte* pointer : *handle.rendezvous(lease).mapping.*member)
      numbers.push_back(number_of(pointer));
    return numbers;
  };
}

template <class Pointer>
auto pointer(Pointer Mapping::* member) {
  return [member](const Handle& handle) {
    const Lease lease = handle.lease();
    return number_of(*handle.rendezvous(lease).mapping.*member);
  };
}

}  // namespace

void bind_handles(py::module_& module) {
  py::class_<Handle>(module, "Handle")
      .def_readonly("id", &Handle::id)
      .def_readonly("rank", &Handle::rank)
      .def_readonly("world_size", &Handle::world_size)
      .def_readonly("buffer_size", &Handle::buffer_size)
      .def_readonly("pad_size", &Handle::pad_size)
      .def_readonly("offset", &Handle::offset)
      .def_property_readonly("site", [](const Handle& of) { return to_str(of.site); })
      .def_property_readonly("device", [](const Handle& of) { return of.heap->device(); })
      .def_property_readonly("is_valid", &Handle::is_valid)
      .def_property_readonly("buffers", pointers(&Mapping::buffers))
      .def_property_readonly("pads", pointers(&Mapping::pads))
      .def_property_readonly("buffers_on_device", pointer(&Mapping::buffers_on_device))
      .def_property_readonly("pads_on_device", pointer(&Mapping::pads_on_device))
      .def_property_readonly("multicast",
                             [](const Handle& of) { return number_of(of.multicast()); })
      .def("to_rank", &Handle::to_rank)
      .def("view", view);
  module.def("rendezvous", make_handle);
  module.def("handles_at", handles_at);
}

}  // namespace symmem::bindings

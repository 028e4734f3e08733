#include "bindings/calls/words.hpp"

#include "bindings/python/errors.hpp"

namespace symmem::bindings {

Word::Word(py::handle tensor, Role role, const Group* group, bool any_group) {
  const char* name = role == Role::flag ? "flag" : "word";
  const auto invalid = [name](const auto&... what) {
    return Error(ErrorKind::invalid_argument, name, what...);
  };
  if (!is_tensor(tensor)) {
    throw Error(ErrorKind::wrong_type, name, " must be a torch.Tensor, not ",
                Py_TYPE(tensor.ptr())->tp_name);
  }
  dlpack::Tensor described{};
  if (torch_api().describe(tensor.ptr(), &described) == 0) {
    dtype = find_dtype(described.dtype);
  } else {
    PyErr_Clear();
    dtype = find_dtype(tensor.attr("dtype"));
    described = {};
  }
  const bool integer =
      dtype && (is_signed() || dtype->kind == engine::ElementType::Kind::unsigned_integer);
  if (!integer || dtype->itemsize < (role == Role::flag ? 8U : 4U)) {
    throw invalid(" must be a ", role == Role::flag ? "64-bit" : "32- or 64-bit", " integer, not ",
                  to_string(py::str(tensor.attr("dtype"))));
  }
  std::int64_t elements = 1;
  for (std::int32_t axis = 0; axis < described.ndim; ++axis) elements *= described.shape[axis];
  if (elements != 1) throw invalid(" must have one element, but it has ", elements);
  if (described.data) check_storage(tensor, described, name);

  place = DeviceHeap::find_place(static_cast<std::byte*>(described.data) + described.byte_offset,
                                 group);
  if (!place.lease) {
    throw invalid(
        " is not in this rank's symmetric memory; allocate it with symmem.empty(), and "
        "pass this rank's own tensor rather than a view of a peer's",
        DeviceHeap::any_inherited() ? ". A forked process cannot use its parent's tensors" : "");
  }
  const char* site = place.lease->origin.site;
  if (place.offset % dtype->itemsize != 0) {
    throw invalid(" is misaligned: it begins at byte ", place.offset,
                  " of the tensor allocated at ", site, ", which is not a multiple of ",
                  dtype->itemsize);
  }
  if (!place.rendezvous || (!group && !any_group)) {
    const bool elsewhere = !place.lease.heap().all_rendezvous(place.lease).empty();
    throw invalid(
        " has had no rendezvous",
        elsewhere ? " in this group, only in another or in one that has been destroyed" : "",
        "; call symmem.rendezvous on the tensor allocated at ", site);
  }
}

std::size_t Word::to_rank(py::handle peer) const {
  return bindings::to_rank(peer, "peer", place.rendezvous->mapping->buffers.size());
}

std::uint64_t Word::to_bits(py::handle value, const char* name, bool added) const {
  std::int64_t number = 0;
  bool beyond_64_bits = false;
  try {
    number = to_integer(value, name);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid_argument) throw;
    beyond_64_bits = true;
  }
  const bool wide = dtype->itemsize == sizeof(std::uint64_t);
  if (beyond_64_bits && wide && !is_signed()) {
    const auto index = py::reinterpret_steal<py::object>(PyNumber_Index(value.ptr()));
    const std::uint64_t bits = index ? PyLong_AsUnsignedLongLong(index.ptr()) : 0;
    if (!PyErr_Occurred()) return bits;
    PyErr_Clear();
  } else if (!beyond_64_bits) {
    const std::int64_t least = !is_signed() && !added ? 0 : wide ? INT64_MIN : INT32_MIN;
    const std::int64_t most = wide ? INT64_MAX : is_signed() ? INT32_MAX : std::int64_t{UINT32_MAX};
    if (number >= least && number <= most) return static_cast<std::uint64_t>(number);
  }
  throw Error(ErrorKind::invalid_argument, name, " is ", to_string(py::str(value)),
              ", which does not fit in ", dtype->name);
}

}  // namespace symmem::bindings

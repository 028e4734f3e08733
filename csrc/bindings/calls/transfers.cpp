#include "bindings/calls/transfers.hpp"

#include "bindings/movers/mover.hpp"

namespace symmem::bindings {
namespace {

/// It lasts as long as `hdl`.
const Handle& native_handle(py::handle hdl) {
  static PyObject* const attribute = PyUnicode_InternFromString("_native");
  static const py::detail::type_info* const type = py::detail::get_type_info(typeid(Handle));
  const py::object native = py::getattr(hdl, attribute, py::none());
  // Reading the instance directly saves a tenth of a small put.
  if (Py_TYPE(native.ptr()) == type->type) {
    return *reinterpret_cast<py::detail::instance*>(native.ptr())
                ->get_value_and_holder(type)
                .value_ptr<Handle>();
  }
  throw Error(ErrorKind::wrong_type, "hdl must be a symmem.Handle, not ",
              to_string(py::type::handle_of(hdl).attr("__name__")));
}

}  // namespace

Transfer::Transfer(py::handle tensor, py::handle hdl, py::handle peer, py::handle offset,
                   bool sending)
    : sending_(sending),
      local_(read_plain_tensor(tensor, sending ? "src" : "dst")),
      handle_(native_handle(hdl)),
      peer_(handle_.to_rank(peer, "peer")) {
  const char* name = sending ? "src" : "dst";
  const std::int64_t elements = to_integer(offset, "offset");
  const std::size_t itemsize = local_.tensor.type()->itemsize;
  if (elements < 0) throw Error(ErrorKind::invalid_argument, "offset is negative: ", elements);
  if (static_cast<std::size_t>(elements) > AllocationRequest::kMaxBytes / itemsize)
    throw Error(ErrorKind::invalid_argument, "offset is too large: it overflows a size in bytes");
  start_ = handle_.offset + (static_cast<std::size_t>(elements) * itemsize);
  if (const std::size_t end = start_ + local_.tensor.nbytes(); end > handle_.buffer_size) {
    throw Error(ErrorKind::invalid_argument, name, " and offset reach bytes ", start_, " to ", end,
                ", but the buffer has ", handle_.buffer_size);
  }
  lease_ = handle_.lease();
  mover().check_operand(tensor, local_, name);
}

void Transfer::run() const {
  mover().copy(
      {sending_, local_.tensor.operand(), lease_, handle_.rendezvous(lease_), peer_, start_});
}

}  // namespace symmem::bindings

#include "bindings/calls/transfers.hpp"

#include "bindings/python/caller.hpp"
#include "bindings/python/site.hpp"
#include "collectives/copy.hpp"
#include "collectives/cuda/transfers.hpp"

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
  if (handle_.on_gpu) {
    Gpu::running()->check_device(tensor, local_.tensor, name);
  } else if (local_.on_gpu && !tensor.attr("is_cpu").cast<bool>()) {
    throw Error(ErrorKind::invalid_argument, name, " is on ",
                to_string(py::str(tensor.attr("device"))), ", but hdl is on the CPU");
  }
}

void Transfer::run() const {
  const collectives::Operand local = local_.tensor.operand();
  if (!handle_.on_gpu) {
    PythonCaller caller(Seconds::zero());
    if (local.nbytes > collectives::kBriefBytes) caller.will_block();
    // They may overlap: the peer may be this rank, and the tensor a view of the peer's.
    std::byte* const remote = handle_.rendezvous(lease_).mapping->buffers[peer_] + start_;
    collectives::copy_part(sending_ ? remote : local.data, sending_ ? local.data : remote,
                           local.nbytes, local.nbytes);
    return;
  }
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  const collectives::cuda::Transfer what{sending_,
                                         local,
                                         {lease_.data() + start_, local.nbytes, &lease_},
                                         group().world_rank(static_cast<int>(peer_)),
                                         gpu->current_stream(),
                                         site_or_unknown()};
  PythonCaller caller(Seconds::zero());
  caller.will_block();
  collectives::cuda::queue_transfer(*gpu->session, what);
}

}  // namespace symmem::bindings

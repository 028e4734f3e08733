#include "bindings/python/operands.hpp"

#include "bindings/memory/heaps.hpp"
#include "bindings/movers/mover.hpp"

namespace symmem::bindings {
namespace {

bool has_flag(py::handle tensor, PyObject* method) {
  return steal(PyObject_CallMethodNoArgs(tensor.ptr(), method)).ptr() == Py_True;
}

/// A tensor as DLPack describes it, and the flags that DLPack leaves out.
class Described {
 public:
  Described(py::handle tensor, const char* name) {
    static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
    static PyObject* const is_conj = PyUnicode_InternFromString("is_conj");
    if (!is_tensor(tensor)) {
      throw Error(ErrorKind::wrong_type, name, " must be a torch.Tensor, not ",
                  Py_TYPE(tensor.ptr())->tp_name);
    }
    const Dtype* dtype = describe(tensor);
    if (!dtype) {
      // A dtype that DLPack lacks can still be moved, as an integer of the same size.
      dtype = find_dtype(tensor.attr("dtype"));
      if (dtype && !dtype->exact)
        view_ = tensor.attr("view")(find_dtype(dtype->dlpack)->torch_dtype);
      if (!view_ || !describe(view_)) {
        throw Error(ErrorKind::invalid_argument, name,
                    " must be a dense tensor with memory of its own, but it is on ",
                    to_string(py::str(tensor.attr("device"))), " with layout ",
                    to_string(py::str(tensor.attr("layout"))));
      }
    }
    const auto axes = static_cast<std::size_t>(dlpack_.ndim);
    description = {
        .data = static_cast<std::byte*>(dlpack_.data) + dlpack_.byte_offset,
        .type = dtype,
        .shape = {dlpack_.shape, axes},
        .strides = {dlpack_.strides, dlpack_.strides ? axes : 0},
        .negated = has_flag(tensor, is_neg),
        .conjugated =
            dtype->kind == engine::ElementType::Kind::complex && has_flag(tensor, is_conj),
    };
    empty = std::ranges::count(description.shape, 0) != 0;
    if (!empty && (!dlpack_.data || (on_gpu() && dlpack_.device.type != dlpack::Device::kCuda))) {
      throw Error(ErrorKind::invalid_argument, name,
                  " must be a dense CPU tensor with memory of its own");
    }
    check_storage(tensor, dlpack_, name);
  }

  [[nodiscard]] bool on_gpu() const noexcept { return dlpack_.device.type != dlpack::Device::kCpu; }

  engine::Description description;
  bool empty = false;

 private:
  const Dtype* describe(py::handle tensor) {
    if (torch_api().describe(tensor.ptr(), &dlpack_) == 0) return find_dtype(dlpack_.dtype);
    PyErr_Clear();
    return nullptr;
  }

  dlpack::Tensor dlpack_{};
  py::object view_;  // The description may borrow this view's shape and strides.
};

}  // namespace

engine::Tensor read_cpu_tensor(py::handle tensor, const char* name) {
  const Described described(tensor, name);
  if (described.on_gpu()) {
    throw Error(ErrorKind::invalid_argument, name,
                " must be a dense CPU tensor with memory of its own");
  }
  return {described.description, DeviceHeap::find_on_cpu(described.description.data)};
}

PlainTensor read_plain_tensor(py::handle tensor, const char* name) {
  const Described described(tensor, name);
  Lease lease = described.empty ? Lease() : DeviceHeap::find(described.description.data);
  MoverRef mover = lease                ? DeviceHeap::of(lease).mover
                   : described.on_gpu() ? cuda_mover()
                                        : host_mover();
  PlainTensor read{{described.description, std::move(lease)}, std::move(mover)};
  if (!read.tensor.operand().plain()) {
    throw Error(ErrorKind::invalid_argument, name,
                " must be contiguous, and not a negated or conjugated view");
  }
  return read;
}

collectives::Reduction read_reduction(py::handle op, bool bitwise) {
  const std::size_t known = bitwise ? engine::kReductionNames.size()
                                    : static_cast<std::size_t>(collectives::Reduction::max) + 1;
  return static_cast<collectives::Reduction>(to_choice(
      op, "op", std::span(engine::kReductionNames).first(known), "sum, avg, prod, min or max"));
}

}  // namespace symmem::bindings

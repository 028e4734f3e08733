#include "bindings/operands.hpp"

#include "bindings/errors.hpp"
#include "bindings/heaps.hpp"

namespace symmem::bindings {
namespace {

bool is_contiguous(const dlpack::Tensor& tensor) noexcept {
  std::int64_t expected = 1;
  for (std::int32_t axis = tensor.ndim - 1; tensor.strides && axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

/// Returns the dtype, and fills in the rest.
const Dtype& describe(py::handle tensor, const char* name, dlpack::Tensor& described) {
  if (torch_api().describe(tensor.ptr(), &described) == 0) {
    if (const Dtype* dtype = find_dtype(described.dtype)) return *dtype;
  }
  PyErr_Clear();
  // A dtype that DLPack lacks can still be moved, as an integer of the same size.
  if (const Dtype* dtype = find_dtype(tensor.attr("dtype")); dtype && !dtype->exact) {
    const py::object plain = tensor.attr("view")(find_dtype(dtype->dlpack)->torch_dtype);
    describe(plain, name, described);
    // The view dies here, and takes its shape with it.
    described.ndim = 0;
    return *dtype;
  }
  throw Error(ErrorKind::invalid_argument, name, " must be a dense tensor with memory of its own");
}

}  // namespace

TensorOperand Operands::read(py::handle tensor, const char* name, bool written) {
  if (!is_tensor(tensor)) {
    throw Error(ErrorKind::wrong_type, name, " must be a torch.Tensor, not ",
                Py_TYPE(tensor.ptr())->tp_name);
  }
  dlpack::Tensor described{};
  TensorOperand operand;
  operand.tensor = tensor;
  operand.dtype = &describe(tensor, name, described);
  operand.data = static_cast<std::byte*>(described.data) + described.byte_offset;
  operand.nbytes = operand.dtype->itemsize;
  for (std::int32_t axis = 0; axis < described.ndim; ++axis) {
    operand.nbytes *= static_cast<std::size_t>(described.shape[axis]);
  }
  bool plain = is_contiguous(described);
  if (!operand.dtype->exact) {
    operand.nbytes = tensor.attr("nbytes").cast<std::size_t>();
    plain = tensor.attr("is_contiguous")().cast<bool>();
  } else if (operand.dtype->dlpack.code == dlpack::DataType::kComplex) {
    plain = plain && !tensor.attr("is_conj")().cast<bool>();
  } else if (operand.nbytes == operand.dtype->itemsize) {
    // `x.conj().imag` is a view that torch negates lazily. It has a stride of 2, so it passes for
    // contiguous only if it has one element.
    plain = !tensor.attr("is_neg")().cast<bool>();
  }
  operand.on_gpu = described.device.type != dlpack::Device::kCpu;
  if (operand.nbytes == 0) {
    operand.data = nullptr;
    return operand;
  }
  if (!described.data ||
      (operand.on_gpu && (copy_strided_ || described.device.type != dlpack::Device::kCuda))) {
    throw Error(ErrorKind::invalid_argument, name,
                " must be a dense CPU tensor with memory of its own");
  }

  if (!plain) {
    if (!copy_strided_) throw Error(ErrorKind::invalid_argument, name, " must be contiguous");
    const py::object copy =
        tensor.attr("detach")().attr("resolve_conj")().attr("resolve_neg")().attr("contiguous")();
    temporaries_.push_back({copy, written ? tensor : py::handle()});
    return read(copy, name, false);
  }
  if (Lease lease = DeviceHeap::find(operand.data);
      lease &&
      operand.nbytes <= static_cast<std::size_t>(lease.data() + lease->nbytes - operand.data)) {
    operand.on_gpu = lease.heap().device_type() != "cpu";
    operand.lease = std::move(lease);
  }
  return operand;
}

void Operands::keep_apart(TensorOperand& input, const collectives::Operand& output) {
  const std::less<const std::byte*> before;
  if (!before(input.data, output.data + output.nbytes) ||
      !before(output.data, input.data + input.nbytes))
    return;
  temporaries_.push_back({input.tensor.attr("detach")().attr("clone")(), {}});
  input = read(temporaries_.back().copy, "tensor", false);
}

void Operands::write_back() const {
  for (const auto& [copy, target] : temporaries_) {
    if (target) overwrite(target, copy);
  }
}

}  // namespace symmem::bindings

// Which collectives on CUDA tensors symmem's kernels can serve, and how they are launched.
#pragma once

#include "torch/backend/arguments.hpp"

namespace symmem::backend {

/// The kernel that does this collective among `ranks` ranks, if there is one.
inline std::optional<capi::Kind> kernel_of_kind(const Arguments& arguments, int ranks) {
  using enum capi::Kind;
  const capi::CollectiveArgs& call = arguments.collective();
  const TensorRefs outputs = arguments.outputs();
  const TensorRefs inputs = arguments.inputs();
  switch (call.kind) {
    case all_reduce:
    case broadcast:
    case all_gather:
    case reduce_scatter:
      if (outputs.size() == arguments.operations()) return call.kind;
      break;
    case all_gather_list: {
      const auto fits = [&](const at::Tensor* out) { return out->numel() == inputs[0]->numel(); };
      if (inputs.size() == 1 && std::ranges::all_of(outputs, fits)) return call.kind;
      break;
    }
    case all_to_all_rows: {
      // Splits that are equal here need not be on the other ranks, so any at all go to NCCL.
      const bool has_splits = call.output_splits.size + call.input_splits.size != 0;
      if (!has_splits && inputs[0]->dim() > 0 && inputs[0]->size(0) % ranks == 0) return all_to_all;
      break;
    }
    default:
      break;
  }
  return std::nullopt;
}

/// The kernel that takes these arguments. If there is none, the call is for NCCL to make, or to
/// refuse. Ranks whose calls NCCL would take all get the same answer.
inline std::optional<capi::Kind> kernel_for(const Arguments& arguments, int ranks) {
  const c10d::ReduceOp* const op = arguments.reduce_op();
  if (arguments.is_refused() || arguments.outputs().empty() ||
      (op && op->op_ > c10d::ReduceOp::MAX)) {
    return std::nullopt;
  }
  // NCCL gathers into a list whatever the strides are, so one rank's must not change the route.
  const bool any_strides = arguments.collective().kind == capi::Kind::all_gather_list;
  const auto suits = [&](const at::Tensor* tensor) {
    // Like NCCL, a kernel takes a channels-last tensor's memory as it lies.
    return is_plain(*tensor) && !tensor->is_neg() && !tensor->is_conj() &&
           tensor->device() == arguments.outputs()[0]->device() &&
           (any_strides || tensor->is_contiguous(tensor->suggest_memory_format())) &&
           has_memory(*tensor) && !(op && tensor->is_floating_point() && tensor->itemsize() == 1);
  };
  if (!std::ranges::all_of(arguments.tensors(), suits)) return std::nullopt;
  return kernel_of_kind(arguments, ranks);
}

inline bool is_in_gpu_heap(const at::Tensor* tensor) {
  return tensor->has_storage() && gpu_table->is_in_gpu_heap(tensor->storage().data());
}

/// Calls GpuTable::launch. `group` is a _C.Group. Needs the GIL.
inline void launch_kernel(py::handle group, capi::Kind kernel, Arguments& arguments, double timeout,
                          std::uintptr_t side_stream, capi::Completion** completion) {
  const TensorRefs outputs = arguments.outputs();
  const int device = outputs.empty() ? -1 : outputs[0]->device().index();
  check(gpu_table->launch(group.ptr(), &arguments.for_kernel(kernel, timeout), device, side_stream,
                          completion));
}

/// The kernel takes contiguous tensors only, so this gathers through copies, on the current stream.
inline void launch_strided_gather(py::handle group, const Arguments& arguments, double timeout) {
  const at::Tensor input = arguments.inputs()[0]->contiguous();
  Tensors copies;
  for (const at::Tensor* output : arguments.outputs()) copies.push_back(output->contiguous());
  Arguments on_copies(arguments.type(), capi::Kind::all_gather_list);
  launch_kernel(group, capi::Kind::all_gather_list, on_copies.on(copies, input), timeout, 0,
                nullptr);
  for (std::size_t rank = 0; rank < copies.size(); ++rank)
    arguments.outputs()[rank]->copy_(copies[rank]);
}

}  // namespace symmem::backend

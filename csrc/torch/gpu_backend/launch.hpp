// A collective on CUDA tensors, and whether symmem's kernels can serve it.
#pragma once

#include "torch/backend/arguments.hpp"
#include "torch/gpu_backend/work.hpp"

namespace symmem::backend {

struct Launch {
  c10d::OpType type;
  capi::Kind kind;
  Tensors outputs{};
  Tensors inputs{};
  std::optional<c10d::ReduceOp> op{};
  std::int64_t root = 0;

  [[nodiscard]] Tensors tensors() const {
    Tensors all = outputs;
    all.insert(all.end(), inputs.begin(), inputs.end());
    return all;
  }

  /// Symmetric outputs are left out, since a Work must not keep them from being freed.
  [[nodiscard]] Tensors ordinary_outputs() const {
    Tensors ordinary = outputs;
    std::erase_if(ordinary, [](const at::Tensor& tensor) {
      return gpu_table->is_in_gpu_heap(tensor.storage().data());
    });
    return ordinary;
  }

  /// NCCL gathers into a list whatever the strides are, so one rank's must not change the route.
  [[nodiscard]] bool needs_contiguous_copies() const {
    const auto contiguous = [](const at::Tensor& tensor) { return tensor.is_contiguous(); };
    return kind == capi::Kind::all_gather_list && !std::ranges::all_of(tensors(), contiguous);
  }

  [[nodiscard]] Launch on_contiguous_copies() const {
    Launch copies = *this;
    for (Tensors* side : {&copies.outputs, &copies.inputs}) {
      for (at::Tensor& tensor : *side) tensor = tensor.contiguous();
    }
    return copies;
  }

  /// If not, it is for NCCL to do, or to refuse. Ranks whose calls NCCL would take get one answer.
  [[nodiscard]] bool suits_the_kernels() const {
    if (kind == capi::Kind::barrier) return true;
    if (outputs.empty() || (op && op->op_ > c10d::ReduceOp::MAX)) return false;
    if (kind == capi::Kind::all_gather_list) {
      const auto fits = [&](const at::Tensor& out) { return out.numel() == inputs[0].numel(); };
      if (inputs.size() != 1 || !std::ranges::all_of(outputs, fits)) return false;
    } else if (!inputs.empty() && inputs.size() != outputs.size()) {
      return false;
    }
    return std::ranges::all_of(tensors(), [&](const at::Tensor& tensor) {
      // Like NCCL, a call takes a channels-last tensor's memory as it lies.
      return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
             !tensor.is_neg() && !tensor.is_conj() && tensor.device() == outputs[0].device() &&
             element_type(tensor.scalar_type()) &&
             (kind == capi::Kind::all_gather_list ||
              tensor.is_contiguous(tensor.suggest_memory_format())) &&
             has_memory(tensor) && !(op && tensor.is_floating_point() && tensor.itemsize() == 1);
    });
  }

  /// `group` is a _C.Group. Needs the GIL.
  void queue(py::handle group, double timeout, std::uintptr_t side_stream,
             capi::Completion** completion) const {
    std::vector<capi::Tensor> described;
    for (const at::Tensor& tensor : outputs)
      described.push_back(describe(tensor, /*written=*/true));
    for (const at::Tensor& tensor : inputs)
      described.push_back(describe(tensor, /*written=*/false));
    for (capi::Tensor& tensor : described) {
      tensor.strides = nullptr;
      tensor.symmetric = gpu_table->is_in_gpu_heap(tensor.data);
    }
    std::vector<capi::Counts> counts(outputs.size(), {1, inputs.empty() ? 0U : 1U});
    if (kind == capi::Kind::barrier || kind == capi::Kind::all_gather_list)
      counts = {{outputs.size(), inputs.size()}};
    const capi::Call call{
        .kind = kind,
        .tensors = {described.data(), described.size()},
        .operations = {counts.data(), counts.size()},
        .reduction = static_cast<capi::Reduction>(op ? op->op_ : c10d::ReduceOp::SUM),
        .root = root,
        .timeout = timeout};
    check(gpu_table->launch(group.ptr(), &call, outputs.empty() ? -1 : outputs[0].device().index(),
                            side_stream, completion));
  }
};

}  // namespace symmem::backend

// Turns torch's tensors and options into a capi::Call.
#pragma once

#include <c10/util/SmallVector.h>

#include <array>
#include <atomic>
#include <cstring>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "torch/backend/table.hpp"

namespace symmem::backend {

inline const capi::ElementType* element_type(c10::ScalarType scalar) {
  // Relaxed: each entry has one possible value, and what it points to is older than this library.
  static std::array<std::atomic<const capi::ElementType*>, c10::NumScalarTypes> known{};
  auto& entry = known.at(static_cast<std::size_t>(scalar));
  if (!entry.load(std::memory_order_relaxed)) {
    entry.store(table->element_type(std::string(c10::getDtypeNames(scalar).first).c_str()),
                std::memory_order_relaxed);
  }
  return entry.load(std::memory_order_relaxed);
}

/// The bytes from a strided tensor's first element to the end of its last.
inline std::size_t extent_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  std::int64_t last = 0;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis)
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  return static_cast<std::size_t>(last + 1) * tensor.itemsize();
}

/// Of a strided tensor.
inline bool has_memory(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  const std::size_t end =
      (static_cast<std::size_t>(tensor.storage_offset()) * tensor.itemsize()) + extent_of(tensor);
  return tensor.has_storage() && tensor.storage().nbytes() >= end &&
         tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

/// Why the engine cannot take the tensor, or nothing.
inline std::string problem_with(const at::Tensor& tensor) {
  if (!tensor.defined()) return "a tensor is undefined";
  if (!tensor.is_cpu())
    return "the symmem backend takes CPU tensors, but this one is on " + tensor.device().str();
  if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested() ||
      !element_type(tensor.scalar_type())) {
    return "the tensor is sparse, quantized or nested, but this call takes plain ones";
  }
  return has_memory(tensor) ? "" : "the tensor must be a dense CPU tensor with memory of its own";
}

using TensorRefs = c10::ArrayRef<const at::Tensor*>;

/// It refers to `tensor`, which must have no problem.
inline capi::Tensor describe(const at::Tensor& tensor, bool written) {
  void* data = nullptr;
  // Asking to write gives a copy-on-write tensor memory of its own.
  if (tensor.numel() != 0)
    data = written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  return {data,
          element_type(tensor.scalar_type()),
          {tensor.sizes().data(), tensor.sizes().size()},
          tensor.strides().data(),
          tensor.is_neg(),
          tensor.is_conj(),
          // An empty view has no address of its own.
          table->is_symmetric(data ? data : tensor.storage().data())};
}

/// The arguments of one call, which it refers to. A fault in them is noted rather than thrown,
/// since all ranks must raise.
class Arguments {
 public:
  explicit Arguments(capi::Kind kind) noexcept { call_.kind = kind; }

  /// Adds an operation.
  Arguments& on(at::TensorList outputs, at::TensorList inputs = {}) {
    for (const at::Tensor& tensor : outputs) outputs_.push_back(&tensor);
    for (const at::Tensor& tensor : inputs) inputs_.push_back(&tensor);
    counts_.push_back({outputs.size(), inputs.size()});
    return *this;
  }

  /// Adds an operation for each output, with the input in the same place, if there are inputs.
  Arguments& on_each(at::TensorList outputs, std::optional<at::TensorList> inputs = {}) {
    if (inputs && inputs->size() != outputs.size()) {
      return refuse(
          c10::str("there are ", outputs.size(), " outputs for ", inputs->size(), " inputs"));
    }
    for (std::size_t at = 0; at < outputs.size(); ++at)
      on(outputs.slice(at, 1), inputs ? inputs->slice(at, 1) : at::TensorList());
    return *this;
  }

  /// torch wraps a list of one tensor for each rank in another list, which only a root need fill.
  at::TensorList unwrap(const std::vector<std::vector<at::Tensor>>& lists) {
    if (lists.size() > 1) refuse(c10::str("a call takes one list of tensors, not ", lists.size()));
    return lists.empty() ? at::TensorList() : lists.front();
  }

  /// Call it after `on`.
  Arguments& reducing(const c10d::ReduceOp& op) {
    static_assert(static_cast<int>(c10d::ReduceOp::BXOR) ==
                  static_cast<int>(capi::Reduction::bxor));
    if (op.op_ <= c10d::ReduceOp::BXOR) {
      call_.reduction = static_cast<capi::Reduction>(op.op_);
    } else if (op.op_ == c10d::ReduceOp::PREMUL_SUM && op.supplement_) {
      multiply_by(static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_));
    } else {
      refuse("the reduction is not one that symmem has; for PREMUL_SUM, give it a factor");
    }
    return *this;
  }

  Arguments& rooted(std::int64_t root) noexcept {
    call_.root = root;
    return *this;
  }

  Arguments& split(const std::vector<std::int64_t>& outputs,
                   const std::vector<std::int64_t>& inputs) noexcept {
    call_.output_splits = {outputs.data(), outputs.size()};
    call_.input_splits = {inputs.data(), inputs.size()};
    return *this;
  }

  Arguments& refuse(std::string problem) {
    if (problem_.empty()) problem_ = std::move(problem);
    return *this;
  }

  /// Call it once, last. A timeout that is not positive means the group's.
  const capi::Call& finish(std::chrono::milliseconds timeout) {
    for (const at::Tensor* tensor : outputs_) take(*tensor, /*written=*/true);
    ordinary_outputs_ = ordinary_.size();
    for (const at::Tensor* tensor : inputs_) take(*tensor, /*written=*/false);
    if (!problem_.empty()) {
      call_.problem = problem_.c_str();
      outputs_.clear();
      ordinary_.clear();
      ordinary_outputs_ = 0;
    }
    call_.tensors = {described_.data(), described_.size()};
    call_.operations = {counts_.data(), counts_.size()};
    call_.timeout = std::max(std::chrono::duration<double>(timeout).count(), 0.0);
    return call_;
  }

  using Tensors = c10::SmallVector<const at::Tensor*, 8>;
  [[nodiscard]] const Tensors& outputs() const noexcept { return outputs_; }

  /// After `finish`: those that are not symmetric, the outputs first.
  [[nodiscard]] const Tensors& ordinary() const noexcept { return ordinary_; }
  [[nodiscard]] std::size_t ordinary_outputs() const noexcept { return ordinary_outputs_; }

 private:
  void take(const at::Tensor& tensor, bool written) {
    if (problem_.empty()) problem_ = problem_with(tensor);
    if (!problem_.empty()) return;
    described_.push_back(describe(tensor, written));
    if (!described_.back().symmetric) ordinary_.push_back(&tensor);
  }

  void multiply_by(const c10d::NCCLPreMulSumSupplement& given) {
    const double factor =
        given.tensor_factor.defined() ? given.tensor_factor.item<double>() : given.double_factor;
    const auto store = [this](auto element) {
      std::memcpy(factor_.data(), &element, sizeof element);
    };
    call_.factor = factor_.data();
    if (outputs_.empty()) return;
    const c10::ScalarType type = outputs_.front()->scalar_type();
    if (std::ranges::any_of(outputs_,
                            [type](const at::Tensor* out) { return out->scalar_type() != type; })) {
      refuse("PREMUL_SUM takes tensors of one dtype");
    }
    if (type == at::kDouble) store(factor);
    if (type == at::kFloat) store(static_cast<float>(factor));
    if (type == at::kHalf) store(at::Half(static_cast<float>(factor)));
    if (type == at::kBFloat16) store(at::BFloat16(static_cast<float>(factor)));
  }

  capi::Call call_;
  Tensors outputs_;
  Tensors inputs_;
  Tensors ordinary_;
  std::size_t ordinary_outputs_ = 0;
  c10::SmallVector<capi::Counts, 1> counts_;
  c10::SmallVector<capi::Tensor, 2> described_;
  std::array<std::byte, 8> factor_{};
  std::string problem_;
};

}  // namespace symmem::backend

// Turns torch's tensors and options into a capi::CollectiveArgs.
#pragma once

#include <c10/util/SmallVector.h>

#include <array>
#include <atomic>
#include <cstring>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch/backend/table.hpp"

namespace symmem::backend {

using Tensors = std::vector<at::Tensor>;
using TensorRefs = c10::ArrayRef<const at::Tensor*>;
using TensorRefList = c10::SmallVector<const at::Tensor*, 8>;

inline TensorRefList refs_to(const Tensors& tensors) {
  TensorRefList refs;
  for (const at::Tensor& tensor : tensors) refs.push_back(&tensor);
  return refs;
}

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

inline bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_quantized() &&
         !tensor.is_nested() && element_type(tensor.scalar_type());
}

/// Whether a strided tensor's storage has all of its elements.
inline bool has_memory(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  const std::size_t end =
      (static_cast<std::size_t>(tensor.storage_offset()) * tensor.itemsize()) + extent_of(tensor);
  return tensor.has_storage() && tensor.storage().nbytes() >= end &&
         tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

/// Says why the CPU's engine cannot take the tensor. The text is empty if it can.
inline std::string problem_with(const at::Tensor& tensor) {
  if (!tensor.defined()) return "a tensor is undefined";
  if (!tensor.is_cpu())
    return "the symmem backend takes CPU tensors, but this one is on " + tensor.device().str();
  if (!is_plain(tensor))
    return "the tensor is sparse, quantized or nested, but this call takes plain ones";
  return has_memory(tensor) ? "" : "the tensor must be a dense CPU tensor with memory of its own";
}

/// The description borrows from `tensor`, in which `problem_with` must have found nothing.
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

/// Collects the arguments of one call, and borrows them. A fault in them is recorded instead of
/// thrown, because the peers must hear of it and raise too.
class Arguments {
 public:
  Arguments(c10d::OpType type, capi::Kind kind) noexcept : type_(type) { call_.kind = kind; }

  /// Adds an operation.
  Arguments& on(at::TensorList outputs, at::TensorList inputs = {}) {
    for (const at::Tensor& tensor : outputs) outputs_.push_back(&tensor);
    for (const at::Tensor& tensor : inputs) inputs_.push_back(&tensor);
    counts_.push_back({outputs.size(), inputs.size()});
    return *this;
  }

  /// Adds an operation for each output, with the input in the same place, if there are inputs.
  Arguments& on_each(at::TensorList outputs, std::optional<at::TensorList> inputs = {}) {
    if (inputs && !pair_up(outputs, *inputs)) return on(outputs, *inputs);
    for (std::size_t at = 0; at < outputs.size(); ++at)
      on(outputs.slice(at, 1), inputs ? inputs->slice(at, 1) : at::TensorList());
    return *this;
  }

  /// Refuses the call, and returns false, unless there is an output for each input.
  bool pair_up(at::TensorList outputs, at::TensorList inputs) {
    if (outputs.size() == inputs.size()) return true;
    refuse(c10::str("there are ", outputs.size(), " outputs for ", inputs.size(), " inputs"));
    return false;
  }

  /// torch wraps a list of one tensor for each rank in another list, which only a root need fill.
  at::TensorList unwrap(const std::vector<std::vector<at::Tensor>>& lists) {
    if (lists.size() > 1) refuse(c10::str("a call takes one list of tensors, not ", lists.size()));
    return lists.empty() ? at::TensorList() : lists.front();
  }

  Arguments& reducing(const c10d::ReduceOp& op) noexcept {
    op_ = &op;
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

  /// Gives the order in which a future lists the outputs, where that is not the operations'.
  Arguments& returning(TensorRefs results) noexcept {
    results_ = results;
    return *this;
  }

  /// Completes the description for the CPU's engine. Call it once. A timeout that is not positive
  /// means the group's.
  const capi::CollectiveArgs& for_cpu(std::chrono::milliseconds timeout) {
    read_reduce_op();
    for (const at::Tensor* tensor : outputs_) take(*tensor, /*written=*/true);
    ordinary_outputs_ = ordinary_.size();
    for (const at::Tensor* tensor : inputs_) take(*tensor, /*written=*/false);
    if (is_refused()) {
      call_.problem = problem_.c_str();
      outputs_.clear();
      results_ = {};
      ordinary_.clear();
      ordinary_outputs_ = 0;
    }
    return complete(std::max(seconds_in(timeout), 0.0));
  }

  /// Completes the description for the kernel that `kernel_for` has chosen. Call it once.
  const capi::CollectiveArgs& for_kernel(capi::Kind kernel, double timeout) {
    call_.kind = kernel;
    read_reduce_op();
    for (const at::Tensor* out : outputs_) described_.push_back(describe(*out, /*written=*/true));
    for (const at::Tensor* in : inputs_) described_.push_back(describe(*in, /*written=*/false));
    for (capi::Tensor& tensor : described_) {
      tensor.strides = nullptr;
      tensor.symmetric = gpu_table->is_in_gpu_heap(tensor.data);
    }
    return complete(timeout);
  }

  [[nodiscard]] c10d::OpType type() const noexcept { return type_; }
  [[nodiscard]] const capi::CollectiveArgs& collective() const noexcept { return call_; }
  [[nodiscard]] const c10d::ReduceOp* reduce_op() const noexcept { return op_; }
  [[nodiscard]] bool is_refused() const noexcept { return !problem_.empty(); }
  [[nodiscard]] std::size_t operations() const noexcept { return counts_.size(); }
  [[nodiscard]] TensorRefs outputs() const noexcept { return outputs_; }
  [[nodiscard]] TensorRefs inputs() const noexcept { return inputs_; }
  [[nodiscard]] TensorRefs results() const noexcept {
    return results_.empty() ? outputs() : results_;
  }

  [[nodiscard]] TensorRefList tensors() const {
    TensorRefList all = outputs_;
    all.append(inputs_);
    return all;
  }

  /// After `for_cpu`: the tensors that are not symmetric, the outputs first.
  [[nodiscard]] TensorRefs ordinary() const noexcept { return ordinary_; }
  [[nodiscard]] std::size_t ordinary_outputs() const noexcept { return ordinary_outputs_; }

 private:
  void refuse(std::string problem) {
    if (problem_.empty()) problem_ = std::move(problem);
  }

  const capi::CollectiveArgs& complete(double timeout) noexcept {
    call_.tensors = {described_.data(), described_.size()};
    call_.operations = {counts_.data(), counts_.size()};
    call_.timeout = timeout;
    return call_;
  }

  /// This is put off until NCCL has been ruled out, since reading a factor from a GPU would block
  /// the host.
  void read_reduce_op() {
    static_assert(static_cast<int>(c10d::ReduceOp::BXOR) ==
                  static_cast<int>(capi::Reduction::bxor));
    if (!op_) return;
    if (op_->op_ <= c10d::ReduceOp::BXOR) {
      call_.reduction = static_cast<capi::Reduction>(op_->op_);
    } else if (op_->op_ == c10d::ReduceOp::PREMUL_SUM && op_->supplement_) {
      multiply_by(static_cast<const c10d::NCCLPreMulSumSupplement&>(*op_->supplement_));
    } else {
      refuse("the reduction is not one that symmem has; for PREMUL_SUM, give it a factor");
    }
  }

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

  const c10d::OpType type_;
  capi::CollectiveArgs call_;
  const c10d::ReduceOp* op_ = nullptr;
  TensorRefList outputs_;
  TensorRefList inputs_;
  TensorRefs results_;
  TensorRefList ordinary_;
  std::size_t ordinary_outputs_ = 0;
  c10::SmallVector<capi::Counts, 1> counts_;
  c10::SmallVector<capi::Tensor, 2> described_;
  std::array<std::byte, 8> factor_{};
  std::string problem_;
};

}  // namespace symmem::backend

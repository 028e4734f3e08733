// An output of a call, as its Work remembers it.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "torch/backend/arguments.hpp"

namespace symmem::backend {

/// A weak reference to an output. It can give the result for as long as anything keeps the memory,
/// whether that is a tensor or the request's pin.
class WeakOutput {
 public:
  explicit WeakOutput(const at::Tensor& tensor)
      : tensor_(tensor.getIntrusivePtr()), dtype_(tensor.dtype()) {
    if (tensor.layout() != at::kStrided) return;
    storage_.emplace(tensor.storage().getWeakStorageImpl());
    data_ = tensor.numel() == 0 ? nullptr : tensor.const_data_ptr();
    extent_ = extent_of(tensor);
    offset_ = tensor.storage_offset();
    sizes_ = tensor.sizes();
    strides_ = tensor.strides();
    negated_ = tensor.is_neg();
    conjugated_ = tensor.is_conj();
  }

  /// Returns the tensor, or else a new view of its storage, or else an undefined tensor.
  [[nodiscard]] at::Tensor lock() const {
    if (auto tensor = tensor_.lock()) return at::Tensor(std::move(tensor));
    auto storage = storage_ ? storage_->lock() : nullptr;
    // FSDP frees a storage by resizing it.
    if (!storage ||
        storage->nbytes() < (static_cast<std::size_t>(offset_) * dtype_.itemsize()) + extent_)
      return {};
    return view_of(c10::Storage(std::move(storage)), offset_);
  }

  /// Copies the output from the block that an ended `request` pins. With no pin, it is undefined.
  [[nodiscard]] at::Tensor copy_out(capi::Request* request) const {
    if (!storage_ || !request) return {};
    c10::Storage copy(c10::Storage::use_byte_size_t(), static_cast<std::int64_t>(extent_),
                      c10::GetDefaultCPUAllocator(),
                      /*resizable=*/true);
    if (extent_ != 0 && !table->copy_pinned(request, copy.mutable_data(), data_, extent_))
      return {};
    return view_of(std::move(copy), 0);
  }

 private:
  [[nodiscard]] at::Tensor view_of(c10::Storage storage, std::int64_t offset) const {
    const c10::DispatchKeySet keys(
        c10::computeDispatchKey(dtype_.toScalarType(), at::kStrided, storage.device()));
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype_);
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_, offset);
    view._set_neg(negated_);
    view._set_conj(conjugated_);
    return view;
  }

  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor_;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;  // A sparse tensor has none.
  caffe2::TypeMeta dtype_;
  const void* data_ = nullptr;
  std::size_t extent_ = 0;
  std::int64_t offset_ = 0;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  bool negated_ = false;
  bool conjugated_ = false;
};

}  // namespace symmem::backend

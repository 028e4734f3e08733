// The c10d::Work of calls on CUDA tensors. As NCCL's, it orders streams instead of blocking.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "capi/gpu_table.hpp"
#include "torch/backend/registration.hpp"
#include "torch/backend/table.hpp"

namespace symmem::backend {

inline const capi::GpuTable* gpu_table = nullptr;

using Tensors = std::vector<at::Tensor>;
using Started = c10::intrusive_ptr<c10d::Work>;

/// It holds tensors only until `wait`. Those of a call on a side stream are all held, so that torch
/// does not reuse their memory meanwhile.
class StreamWork final : public c10d::Work {
 public:
  /// `completion` is null if the call is on the caller's own stream and is no barrier. `stream` is
  /// the side stream, if the call is on one that torch knows.
  StreamWork(int rank, c10d::OpType type, capi::Completion* completion,
             std::optional<c10::Stream> stream, double timeout, const Tensors& outputs,
             Tensors held)
      : c10d::Work(rank, type),
        completion_(completion, gpu_table->drop),
        stream_(stream),
        timeout_(timeout),
        held_(std::move(held)) {
    for (const at::Tensor& tensor : outputs) {
      if (tensor.defined()) outputs_.emplace_back(tensor.getIntrusivePtr());
    }
  }
  StreamWork(const StreamWork&) = delete;
  StreamWork& operator=(const StreamWork&) = delete;

  /// If nobody has waited, torch's allocator must, before it reuses the memory.
  ~StreamWork() override {
    if (!stream_) return;
    const c10::impl::VirtualGuardImpl streams(stream_->device_type());
    for (const at::Tensor& tensor : held_) {
      if (tensor.has_storage())
        streams.recordDataPtrOnStream(tensor.storage().data_ptr(), *stream_);
    }
  }

  bool isCompleted() override {
    bool done = true;
    if (completion_) check(gpu_table->done(completion_.get(), &done));
    return done;
  }

  void synchronize() override {
    registration_.end(*this);
    if (completion_) check(gpu_table->hold_up(completion_.get()));
    Tensors held;  // Dropped after the lock, since that may take the GIL.
    const std::scoped_lock lock(mutex_);
    held.swap(held_);
  }

  /// The host waits only for a barrier, or if it gives a timeout.
  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (!completion_) return true;
    if (timeout.count() > 0) {
      check(gpu_table->await(completion_.get(), std::chrono::duration<double>(timeout).count()));
    } else if (opType_ == c10d::OpType::BARRIER) {
      check(gpu_table->await(completion_.get(),
                             timeout_ + 1));  // The kernel's own error comes first.
    }
    return true;
  }

  Tensors result() override {
    Tensors found;
    for (const auto& output : outputs_) {
      if (auto tensor = output.lock()) found.emplace_back(std::move(tensor));
    }
    if (found.size() == outputs_.size()) return found;
    throw Failure(
        table->usage_error("the call's tensors have been dropped since it was waited for"));
  }

  /// It is complete at once, and makes the stream of whoever uses it wait.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    std::vector<c10::Device> devices;
    if (stream_) devices.push_back(stream_->device());
    auto future = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::create(c10::TensorType::get()), devices);
    const c10::OptionalStreamGuard guard(stream_);
    future->markCompleted(result());
    return future;
  }

 private:
  const std::unique_ptr<capi::Completion, void (*)(capi::Completion*) noexcept> completion_;
  const std::optional<c10::Stream> stream_;
  const double timeout_;
  const Registration registration_{};
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> outputs_;
  Tensors held_;  // The base's mutex guards it.
};

/// For all the calls between `startCoalescing` and `endCoalescing`.
class JointWork final : public c10d::Work {
 public:
  JointWork(int rank, std::vector<Started> parts)
      : c10d::Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const Started& part) { return part->isCompleted(); });
  }

  bool wait(std::chrono::milliseconds timeout) override {
    return std::ranges::all_of(parts_, [&](const Started& part) { return part->wait(timeout); });
  }

  void synchronize() override {
    for (const Started& part : parts_) part->synchronize();
  }

  /// For several parts, it makes the current stream wait, and has no value.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (parts_.size() == 1) return parts_.front()->getFuture();
    wait(kNoTimeout);
    auto future =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(Tensors());
    return future;
  }

 private:
  const std::vector<Started> parts_;
};

}  // namespace symmem::backend

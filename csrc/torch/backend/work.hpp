// The c10d::Work of all of the backend's calls.
#pragma once

#include <c10/core/StreamGuard.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/backend/promise.hpp"
#include "torch/backend/streams.hpp"

namespace symmem::backend {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// A Work waits for a request of the CPU's engine, for an event on a CUDA stream, or for the parts
/// of a coalesced batch. With none of those, it stands for a call that has succeeded. As with NCCL,
/// waiting for an event orders streams instead of blocking the host.
///
/// A Work keeps the tensors in `held` until it has been waited for, and no tensor after that.
class Work final : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type, TensorRefs outputs, TensorRefs held,
       capi::Request* request = nullptr, StreamEvent event = {})
      : c10d::Work(rank, type), request_(request), event_(std::move(event)) {
    for (const at::Tensor* tensor : outputs) outputs_.emplace_back(*tensor);
    for (const at::Tensor* tensor : held) held_.push_back(*tensor);
  }

  Work(int rank, std::vector<WorkPtr> parts)
      : c10d::Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  /// If nobody has waited, torch's allocator must not reuse the tensors until the call has ended.
  ~Work() override { event_.record_stream(held_); }

  /// Making a Work and its Python object takes longer than a barrier. So synchronous collectives
  /// with no outputs, whose Work torch does not return, share this one. It is never destroyed.
  static c10::intrusive_ptr<Work> done() {
    static const auto* const shared =
        new auto(c10::make_intrusive<Work>(-1, c10d::OpType::UNKNOWN, TensorRefs(), TensorRefs()));
    return *shared;
  }

  bool isCompleted() override {
    if (request_) return table->ended(request_.get());
    return event_.query() &&
           std::ranges::all_of(parts_, [](const WorkPtr& part) { return part->isCompleted(); });
  }

  [[nodiscard]] bool isSuccess() const override { return !exception(); }
  [[nodiscard]] int sourceRank() const override {
    return request_ ? table->source(request_.get()) : -1;
  }

  [[nodiscard]] std::exception_ptr exception() const override {
    try {
      check_request();
      std::ignore = event_.query();
    } catch (const EngineError&) {
      return std::current_exception();
    }
    for (const WorkPtr& part : parts_) {
      if (std::exception_ptr error = part->exception()) return error;
    }
    return nullptr;
  }

  /// Makes the current stream wait, and never the host.
  void synchronize() override {
    if (request_) return;
    event_.block_current_stream();
    for (const WorkPtr& part : parts_) part->synchronize();
    finish(0);
  }

  /// If `timeout` passes, the call goes on, and can be waited for again.
  bool wait(std::chrono::milliseconds timeout) override {
    wait_for(seconds_in(timeout));
    return true;
  }

  /// `seconds` is a limit, unless it is 0.
  void wait_for(double seconds) {
    await_end(seconds);
    finish(seconds);
  }

  Tensors result() override {
    await_end(0);
    Tensors value;
    if (!request_ || isSuccess()) value = recover(lock_outputs(), outputs_, request_.get());
    finish(0);
    return value;
  }

  /// The future of a CUDA call is complete at once, and makes the stream of whoever uses it wait.
  c10::intrusive_ptr<Future> getFuture() override {
    if (parts_.size() == 1) return parts_.front()->getFuture();
    if (!parts_.empty()) wait_for(0);
    if (request_) check(table->finish_if_quick(request_.get()));
    std::vector<c10::Device> devices;
    if (event_.stream()) devices.push_back(event_.stream()->device());
    auto future = c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
    Tensors found = lock_outputs();
    if (!request_ || (isCompleted() && isSuccess())) {
      const c10::OptionalStreamGuard guard(event_.stream());
      // If a result has been freed, `getFuture` itself raises, rather than the future.
      future->markCompleted(recover(std::move(found), outputs_, request_.get()));
      return future;
    }
    auto promise = std::make_unique<Promise>(Request(table->share(request_.get())), outputs_,
                                             std::move(found), future);
    {
      const std::scoped_lock lock(mutex_);
      promises_.push_back(promise->progress());
    }
    const capi::Callback fulfil{Promise::fulfil, promise.release()};
    if (!table->on_end(request_.get(), fulfil)) fulfil.function(fulfil.argument);
    return future;
  }

 private:
  [[nodiscard]] Tensors lock_outputs() const {
    Tensors found;
    for (const WeakOutput& output : outputs_) found.push_back(output.lock());
    return found;
  }

  void check_request() const {
    if (request_) check(table->error(request_.get()));
  }

  void await_end(double seconds) const {
    if (request_) check(table->wait(request_.get(), seconds));
    event_.wait(seconds);
    for (const WorkPtr& part : parts_) {
      std::optional<py::gil_scoped_release> unlocked;  // NCCL's Work may block.
      if (table->has_gil()) unlocked.emplace();
      part->wait(std::chrono::ceil<std::chrono::milliseconds>(Seconds(seconds)));
    }
  }

  static void await_callbacks(const Promise::Progress& promise, double seconds) {
    constexpr Seconds kCheckInterruptEvery{50e-3};
    std::optional<py::gil_scoped_release> unlocked;  // The callbacks need the GIL.
    if (table->has_gil()) unlocked.emplace();
    for (int turn = 1; !promise.wait_for(kCheckInterruptEvery); ++turn) {
      check(table->check_interrupt());
      if (seconds <= 0 || turn * kCheckInterruptEvery.count() < seconds) continue;
      throw EngineError(
          table->timeout_error("the callbacks of the call's future did not finish in time"));
    }
  }

  /// Waits for the futures, drops the tensors, and throws the call's error. The call has ended.
  void finish(double seconds) {
    if (registered_) c10d::unregister_work(WorkPtr::reclaim_copy(this));
    // This leaves `done()`'s mutex alone, which a forked child may find locked.
    if (!request_ && !event_ && outputs_.empty()) return;
    std::unique_lock lock(mutex_);
    const std::vector<Promise::Progress> promises = promises_;
    for (const Promise::Progress& promise : promises) {
      lock.unlock();
      await_callbacks(promise, seconds);
      lock.lock();
    }
    // The tensors are dropped after the mutex is unlocked, since dropping one may take the GIL.
    const c10::SmallVector<at::Tensor, 1> held = std::move(held_);
    lock.unlock();
    if (request_) table->release(request_.get());
    check_request();
  }

  const Request request_;
  const StreamEvent event_;
  const std::vector<WorkPtr> parts_;
  /// Whether torch keeps this in its registry, for compiled graphs, until it has been waited for.
  const bool registered_ = c10d::allow_inflight_collective_as_graph_input();
  WeakOutputs outputs_;

  // The base's mutex guards these.
  c10::SmallVector<at::Tensor, 1> held_;
  std::vector<Promise::Progress> promises_;
};

}  // namespace symmem::backend

// The c10d::Work of the backend's calls.
#pragma once

#include <ATen/core/ivalue.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch/backend/promise.hpp"
#include "torch/backend/registration.hpp"

namespace symmem::backend {

/// Until `wait` returns, it holds the call's ordinary outputs, and its request pins the symmetric
/// ones. Without a request, it stands for a call that has succeeded.
class Work final : public c10d::Work {
 public:
  /// `held` are the ordinary ones among `outputs`.
  Work(int rank, c10d::OpType type, capi::Request* request, TensorRefs outputs, TensorRefs held)
      : c10d::Work(rank, type), request_(request) {
    for (const at::Tensor* tensor : outputs) results_.emplace_back(*tensor);
    for (const at::Tensor* tensor : held) held_.push_back(*tensor);
  }

  /// Making a Work and its Python object takes longer than a barrier. So synchronous collectives
  /// with no outputs, whose Work torch does not return, share this one. It is never destroyed.
  static c10::intrusive_ptr<Work> done() {
    static const auto* const shared = new auto(
        c10::make_intrusive<Work>(-1, c10d::OpType::UNKNOWN, nullptr, TensorRefs(), TensorRefs()));
    return *shared;
  }

  bool isCompleted() override { return !request_ || table->ended(request_.get()); }
  [[nodiscard]] bool isSuccess() const override { return !exception(); }
  [[nodiscard]] int sourceRank() const override {
    return request_ ? table->source(request_.get()) : -1;
  }

  [[nodiscard]] std::exception_ptr exception() const override {
    capi::Thrown* thrown = request_ ? table->error(request_.get()) : nullptr;
    return thrown ? std::make_exception_ptr(Failure(thrown)) : nullptr;
  }

  /// If `timeout` passes, the call goes on, and can be waited for again.
  bool wait(std::chrono::milliseconds timeout) override {
    wait_for(std::chrono::duration<double>(timeout).count());
    return true;
  }

  void wait_for(double seconds) {
    if (request_) check(table->wait(request_.get(), seconds));
    finish(seconds);
  }

  std::vector<at::Tensor> result() override {
    if (request_) check(table->wait(request_.get(), 0));
    std::vector<at::Tensor> value;
    if (isSuccess()) value = completed(find(results_), results_, request_.get());
    finish(0);
    return value;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    if (request_) check(table->finish_if_quick(request_.get()));
    c10::intrusive_ptr<Future> future = new_future();
    std::vector<at::Tensor> found = find(results_);
    if (isCompleted() && isSuccess()) {
      // A result that is gone for good is this call's fault, and not the future's.
      future->markCompleted(completed(std::move(found), results_, request_.get()));
      return future;
    }
    auto promise = std::make_unique<Promise>(Request(table->share(request_.get())), results_,
                                             std::move(found), future);
    {
      const std::scoped_lock lock(mutex_);
      promises_.push_back(promise->progress());
    }
    const capi::Callback keep{Promise::keep, promise.release()};
    if (!table->on_end(request_.get(), keep)) keep.function(keep.argument);
    return future;
  }

 private:
  static std::vector<at::Tensor> find(const Results& results) {
    std::vector<at::Tensor> found;
    for (const Result& result : results) found.push_back(result.find());
    return found;
  }

  /// `seconds` is a limit, unless it is 0.
  static void await(const Promise::Progress& promise, double seconds) {
    constexpr std::chrono::duration<double> kCheckInterruptEvery{50e-3};
    std::optional<py::gil_scoped_release> unlocked;  // The callbacks need the GIL.
    if (table->has_gil()) unlocked.emplace();
    for (int turn = 1; !promise.wait_for(kCheckInterruptEvery); ++turn) {
      check(table->check_interrupt());
      if (seconds <= 0 || turn * kCheckInterruptEvery.count() < seconds) continue;
      throw Failure(
          table->timeout_error("the callbacks of the call's future did not finish in time"));
    }
  }

  /// Once the request has ended: waits for its futures, lets go of its tensors, and throws its
  /// error.
  void finish(double seconds) {
    registration_.end(*this);
    if (!request_ && results_.empty()) return;  // A forked child may find `done()`'s mutex locked.
    std::unique_lock lock(mutex_);
    const std::vector<Promise::Progress> promises = promises_;
    for (const Promise::Progress& promise : promises) {
      lock.unlock();
      await(promise, seconds);
      lock.lock();
    }
    const c10::SmallVector<at::Tensor, 1> held =
        std::move(held_);  // Dropping a tensor may take the GIL.
    lock.unlock();
    if (!request_) return;
    table->release(request_.get());
    check(table->error(request_.get()));
  }

  const Request request_;
  const Registration registration_{};
  Results results_;

  // The base's mutex guards these.
  c10::SmallVector<at::Tensor, 1> held_;
  std::vector<Promise::Progress> promises_;
};

}  // namespace symmem::backend

// Completes the future of a request.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <unistd.h>

#include <future>

#include "torch/backend/weak_output.hpp"

namespace symmem::backend {

using Future = c10::ivalue::Future;
struct DropRequest {
  void operator()(capi::Request* request) const noexcept { table->drop(request); }
};
using Request = std::unique_ptr<capi::Request, DropRequest>;
using WeakOutputs = c10::SmallVector<WeakOutput, 1>;

/// Completes `found`: an output whose tensor has gone is copied from the block that `request` pins.
inline Tensors recover(Tensors found, const WeakOutputs& outputs, capi::Request* request) {
  for (std::size_t index = 0; index < found.size(); ++index) {
    if (!found[index].defined()) found[index] = outputs[index].copy_out(request);
    if (found[index].defined()) continue;
    throw EngineError(
        table->usage_error("the result has been freed, since a Work keeps no tensor alive after "
                           "wait(); keep the tensor, or call get_future() before wait()"));
  }
  return found;
}

class Promise {
 public:
  /// Lets `Work::wait` follow a promise without keeping its tensors or its future alive.
  class Progress {
   public:
    /// Waits until the future's callbacks have run. Inside a callback, which one of those may be
    /// waiting for, it waits only until the results have been taken. Returns false if `limit`
    /// passes first.
    [[nodiscard]] bool wait_for(Seconds limit) const {
      const std::shared_future<void>& stage = in_callback ? taken_ : fulfilled_;
      return process_ != ::getpid() || stage.wait_for(limit) == std::future_status::ready;
    }

   private:
    friend Promise;
    std::shared_future<void> taken_;
    std::shared_future<void> fulfilled_;
    pid_t process_ = ::getpid();
  };

  Promise(Request request, WeakOutputs outputs, Tensors found, c10::intrusive_ptr<Future> future)
      : request_(std::move(request)),
        outputs_(std::move(outputs)),
        found_(std::move(found)),
        future_(std::move(future)) {}

  /// Call it at most once.
  Progress progress() {
    Progress progress;
    progress.taken_ = taken_.get_future();
    progress.fulfilled_ = fulfilled_.get_future();
    return progress;
  }

  /// Completes the future, runs its callbacks, and destroys `argument`, which is a Promise. The
  /// request must have ended.
  static void fulfil(void* argument) noexcept {
    const std::unique_ptr<Promise> self(static_cast<Promise*>(argument));
    const bool outer = std::exchange(in_callback, true);
    self->complete();
    in_callback = outer;
    self->future_.reset();
    self->fulfilled_.set_value();
  }

 private:
  void complete() {
    Tensors value;
    std::exception_ptr failure;
    try {
      check(table->error(request_.get()));
      value = recover(std::move(found_), outputs_, request_.get());
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    // If the Work has been dropped, its pins and inputs must go before anybody hears of the end.
    found_.clear();
    request_.reset();
    taken_.set_value();
    failure ? future_->setError(failure) : future_->markCompleted(std::move(value));
  }

  static inline thread_local bool in_callback = false;

  Request request_;
  const WeakOutputs outputs_;
  Tensors found_;
  c10::intrusive_ptr<Future> future_;
  std::promise<void> taken_;
  std::promise<void> fulfilled_;
};

}  // namespace symmem::backend

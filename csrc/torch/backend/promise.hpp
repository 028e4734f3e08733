// Completes the future of a request.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <unistd.h>

#include <future>

#include "torch/backend/result.hpp"

namespace symmem::backend {

using Future = c10::ivalue::Future;
struct DropRequest {
  void operator()(capi::Request* request) const noexcept { table->drop(request); }
};
using Request = std::unique_ptr<capi::Request, DropRequest>;
using Results = c10::SmallVector<Result, 1>;

inline c10::intrusive_ptr<Future> new_future() {
  return c10::make_intrusive<Future>(c10::ListType::ofTensors());
}

/// `found` has each result that the user's tensors still gave. The others come from the pins.
inline std::vector<at::Tensor> completed(std::vector<at::Tensor> found, const Results& results,
                                         capi::Request* request) {
  for (std::size_t index = 0; index < found.size(); ++index) {
    if (!found[index].defined()) found[index] = results[index].copy_out(request);
    if (found[index].defined()) continue;
    throw Failure(
        table->usage_error("the result has been freed, since a Work keeps no tensor alive after "
                           "wait(); keep the tensor, "
                           "or call get_future() before wait()"));
  }
  return found;
}

class Promise {
 public:
  /// How far it has got, for `Work::wait`. It holds nothing else.
  class Progress {
   public:
    /// Waits until the future's callbacks have run. Inside a callback, which one of those may be
    /// waiting for, it waits only until the results have been taken. False after `limit`.
    [[nodiscard]] bool wait_for(std::chrono::duration<double> limit) const {
      const std::shared_future<void>& stage = in_callback ? taken_ : kept_;
      return process_ != ::getpid() || stage.wait_for(limit) == std::future_status::ready;
    }

   private:
    friend Promise;
    std::shared_future<void> taken_;
    std::shared_future<void> kept_;
    pid_t process_ = ::getpid();
  };

  Promise(Request request, Results results, std::vector<at::Tensor> found,
          c10::intrusive_ptr<Future> future)
      : request_(std::move(request)),
        results_(std::move(results)),
        found_(std::move(found)),
        future_(std::move(future)) {}

  /// Call it at most once.
  Progress progress() {
    Progress progress;
    progress.taken_ = taken_.get_future();
    progress.kept_ = kept_.get_future();
    return progress;
  }

  /// Once the request has ended: completes the future, runs its callbacks, and destroys `argument`,
  /// which is a Promise.
  static void keep(void* argument) noexcept {
    const std::unique_ptr<Promise> self(static_cast<Promise*>(argument));
    const bool outer = std::exchange(in_callback, true);
    self->complete();
    in_callback = outer;
    self->future_.reset();
    self->kept_.set_value();
  }

 private:
  void complete() {
    std::vector<at::Tensor> value;
    std::exception_ptr failure;
    try {
      check(table->error(request_.get()));
      value = completed(std::move(found_), results_, request_.get());
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    // Before anybody hears of the end: if the Work was dropped, its pins and its inputs go now.
    found_.clear();
    request_.reset();
    taken_.set_value();
    failure ? future_->setError(failure) : future_->markCompleted(std::move(value));
  }

  static inline thread_local bool in_callback = false;

  Request request_;
  const Results results_;
  std::vector<at::Tensor> found_;
  c10::intrusive_ptr<Future> future_;
  std::promise<void> taken_;
  std::promise<void> kept_;
};

}  // namespace symmem::backend

// The user's end of a Request. Each front end wraps it in its own c10d::Work.
#pragma once

#include "engine/request.hpp"

namespace symmem::engine {

/// Until `wait` returns or it is dropped, it pins the symmetric memory that the request writes. So
/// the front end need not hold those tensors, and can still give their values. Thread-safe.
class Work {
 public:
  /// Make it before the request is started. The request writes its first `outputs` tensors.
  Work(std::shared_ptr<Request> request, std::shared_ptr<Driver> driver, std::size_t outputs);
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work();

  /// In a forked child, a request that the parent had under way counts as having failed.
  [[nodiscard]] bool ended() const noexcept { return request_->ended() || request_->inherited(); }
  /// Empty unless it has ended, and failed.
  [[nodiscard]] std::optional<Error> error() const;
  [[nodiscard]] int source() const noexcept { return request_->ended() ? request_->source() : -1; }

  /// Waits for the end, which the request's own deadline bounds. With `limited`, it instead throws
  /// at the caller's timeout, and the request goes on. The request's own error is not thrown.
  void wait(Caller& caller, bool limited);

  /// Before `on_end`, which must follow unless the request has then ended: as
  /// Driver::finish_if_quick.
  void finish_if_quick(Caller& caller) {
    if (!ended()) driver_->finish_if_quick(*request_, caller);
  }

  /// As Request::on_end.
  [[nodiscard]] bool on_end(std::function<void()> callback);

  /// Fills `to` from `from`. False, and it reads nothing, unless that memory is still pinned.
  [[nodiscard]] bool copy_pinned(std::span<std::byte> to, const std::byte* from);

  /// Once it has ended: lets go of every tensor. It may need the GIL.
  void release() noexcept;

 private:
  const std::shared_ptr<Request> request_;
  const std::shared_ptr<Driver> driver_;
  std::mutex mutex_;  // Guards pins_.
  std::vector<Pin> pins_;
};

}  // namespace symmem::engine

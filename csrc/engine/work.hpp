// The user's end of a Request. The c10d backend wraps it in a c10d::Work.
#pragma once

#include "engine/request.hpp"

namespace symmem::engine {

/// Until it is released or dropped, a Work pins the symmetric memory that the request writes. So
/// the backend need not hold those tensors, and can still give their values. Thread-safe.
class Work {
 public:
  /// A Work must be made before the request is started. The request writes its first `outputs`
  /// tensors.
  Work(std::shared_ptr<Request> request, std::shared_ptr<Driver> driver, std::size_t outputs);
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work();

  /// In a forked child, a request that the parent had under way counts as having failed.
  [[nodiscard]] bool ended() const noexcept { return request_->ended() || request_->inherited(); }
  /// The error is empty unless the request has ended and failed.
  [[nodiscard]] std::optional<Error> error() const;
  [[nodiscard]] int source() const noexcept { return request_->ended() ? request_->source() : -1; }

  /// Waits for the end, which the request's own deadline bounds. With `limited`, it instead throws
  /// at the caller's timeout, and the request goes on. The request's own error is not thrown.
  void wait(Caller& caller, bool limited);

  /// Calls Driver::finish_if_quick. Unless the request has then ended, `on_end` must follow.
  void finish_if_quick(Caller& caller) {
    if (!ended()) driver_->finish_if_quick(*request_, caller);
  }

  /// Calls Request::on_end, and tells the driver that a future depends on the request.
  [[nodiscard]] bool on_end(std::function<void()> callback);

  /// Fills `to` from `from` if that memory is still pinned, and otherwise returns false.
  [[nodiscard]] bool copy_pinned(std::span<std::byte> to, const std::byte* from);

  /// Drops the tensors and pins of a request that has ended. It may take the GIL.
  void release() noexcept;

 private:
  const std::shared_ptr<Request> request_;
  const std::shared_ptr<Driver> driver_;
  std::mutex mutex_;  // Guards pins_.
  std::vector<Pin> pins_;
};

}  // namespace symmem::engine

// A call that was started now and ends later.
#pragma once

#include <functional>
#include <mutex>

#include "core/process.hpp"
#include "engine/tensor.hpp"

namespace symmem::engine {

/// Whatever keeps a request's ordinary tensors alive. Destroying it may need the GIL.
using Owner = std::shared_ptr<void>;

class Request;

/// The interface of what makes progress on a request, which is a Queue or a Messages.
class Driver {
 public:
  Driver() = default;
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  /// Returns once the request has ended, having done its work on this thread if that was possible.
  virtual void finish(Request& request, Caller& caller) = 0;

  /// Does the request's work on this thread if that will take only a moment, and otherwise nothing.
  virtual void finish_if_quick(Request& /*request*/, Caller& /*caller*/) {}

  /// Says that somebody wants the request's result, and will not call `finish` for it.
  virtual void hurry() {}

  /// Says that a future depends on the request, which must therefore end in time.
  virtual void expect(Request& /*request*/) { hurry(); }
};

/// A request is thread-safe, and ends exactly once.
class Request {
 public:
  /// `site` is the user's line, and must live as long as the process.
  Request(std::vector<Tensor> tensors, Owner owner, const char* site, Seconds timeout) noexcept
      : tensors_(std::move(tensors)), site_(site), timeout_(timeout), owner_(std::move(owner)) {}
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  virtual ~Request() = default;

  /// The name by which errors call the request, such as "all_reduce".
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] const char* site() const noexcept { return site_; }
  [[nodiscard]] Seconds timeout() const noexcept { return timeout_; }
  [[nodiscard]] bool inherited() const noexcept { return fork_guard_.inherited(); }

  /// The tensors are there only until the request ends.
  [[nodiscard]] std::span<const Tensor> tensors() const noexcept { return tensors_; }

  [[nodiscard]] bool ended() const noexcept { return state_.load() == kEnded; }
  /// These two are valid once the request has ended. The source is a message's sender, or -1.
  [[nodiscard]] const std::optional<Error>& error() const noexcept { return error_; }
  [[nodiscard]] int source() const noexcept { return source_; }

  /// Ends the request, in one step that runs no Python and no user's code. Its leases go first.
  static void end(std::shared_ptr<Request> request, std::optional<Error> error,
                  int source = -1) noexcept;

  /// Returns false at the caller's timeout. Sleeping does not help the request along.
  [[nodiscard]] bool sleep_until_ended(Caller& caller);

  /// Has `callback` run on another thread when the request ends. If the request has ended already,
  /// this returns false and the callback never runs.
  [[nodiscard]] bool on_end(std::function<void()> callback);

  /// Drops the ordinary tensors of a request that has ended. It may take the GIL.
  void release_owner() noexcept;

  /// Says that no Work refers to the request any more, so that it drops its tensors by itself.
  void abandon() noexcept;
  [[nodiscard]] bool abandoned();

 private:
  static constexpr std::uint32_t kRunning = 0;
  static constexpr std::uint32_t kAwaited = 1;  ///< Running, and a thread may be asleep on state_.
  static constexpr std::uint32_t kEnded = 2;

  std::vector<Tensor> tensors_;
  const char* const site_;
  const Seconds timeout_;
  ForkGuard fork_guard_;

  // The state is sequentially consistent. kEnded publishes the outputs and the two members below.
  std::atomic<std::uint32_t> state_{kRunning};
  std::optional<Error> error_;
  int source_ = -1;

  std::mutex mutex_;  // Guards the rest, and the change to kEnded.
  Owner owner_;
  bool abandoned_ = false;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace symmem::engine

// What a call that may wait needs to know about the thread that makes it.
#pragma once

#include <chrono>
#include <string>

namespace symmem {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// The bindings subclass this to drop the GIL and to notice Ctrl-C, so that no layer below them
/// knows Python. Never call its methods while holding a heap's mutex: they may run Python code,
/// which may release a tensor.
class Caller {
 public:
  explicit Caller(Seconds timeout) noexcept : timeout_(timeout), allowed_(timeout) {}
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  virtual ~Caller() = default;

  [[nodiscard]] Seconds timeout() const noexcept { return timeout_; }

  /// What is left of the timeout, which all the waits of one call share. The clock starts when this
  /// is first asked, so a call that never has to wait never reads it.
  [[nodiscard]] Seconds time_left() noexcept {
    const Clock::time_point now = Clock::now();
    if (start_ == Clock::time_point()) start_ = now;
    return allowed_ - (now - start_);
  }

  /// Gives the waits that follow the whole timeout again.
  void restart_clock() noexcept { start_ = {}; }

  /// Announces that the call may take a while, so that the program's other threads can run.
  virtual void will_block() noexcept {}

  /// Throws if the caller has been interrupted.
  virtual void check_interrupt() {}

  /// Returns the "file:line" of the user's call, or an empty string if that is unknown.
  [[nodiscard]] virtual std::string site() { return {}; }

  /// Returns " at file:line" for an error message, or an empty string.
  [[nodiscard]] std::string at() {
    const std::string where = site();
    return where.empty() ? where : " at " + where;
  }

 protected:
  /// Changes the time for waits, but not the timeout that errors name.
  void allow(Seconds in_all) noexcept { allowed_ = in_all; }

 private:
  Seconds timeout_;
  Seconds allowed_;
  Clock::time_point start_{};
};

/// Delegates to `caller`, but gives the waits of one step their own time limit, `allowed`.
class DelegatingCaller : public Caller {
 public:
  DelegatingCaller(Caller& caller, Seconds allowed) noexcept
      : Caller(caller.timeout()), caller_(caller) {
    allow(allowed);
  }

  void will_block() noexcept override { caller_.will_block(); }
  void check_interrupt() override { caller_.check_interrupt(); }

 private:
  Caller& caller_;
};

}  // namespace symmem

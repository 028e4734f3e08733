// Runs a group's collectives one at a time, in the order of the calls.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "engine/request.hpp"

namespace symmem::engine {

/// A Request that a Queue runs.
class QueuedRequest : public Request {
 public:
  using Request::Request;
  virtual void run(Caller& caller) = 0;

  /// Only for the runner: whether `run` would take only a moment. If not, it must still run soon.
  [[nodiscard]] virtual bool is_quick() { return false; }
};

/// A synchronous call runs on its caller's thread. An asynchronous one runs on a background thread,
/// unless a thread that has to wait for it gets there first. Thread-safe.
///
/// Waking the background thread costs more than a small collective. So while requests are being
/// waited for at once, it is not woken: it polls, and takes only what has been left for a whole
/// tick.
class Queue final : public Driver, public std::enable_shared_from_this<Queue> {
 public:
  /// Runs `body` here, after all that was submitted before. A request's own `run` may call it too.
  template <class Body>
  void run_now(Caller& caller, const Body& body) {
    const Turn turn(*this, caller);
    body();
  }

  /// If no thread can be started for it, the request has ended when this returns.
  void submit(const std::shared_ptr<QueuedRequest>& request, Caller& caller);

  void finish(Request& request, Caller& caller) override;
  void finish_if_quick(Request& request, Caller& caller) override;
  void hurry() override;

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// Makes this thread the runner, for as long as it lives.
  class Turn {
   public:
    Turn(Queue& queue, Caller& caller);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Queue& queue_;
    bool nested_;
  };

  // These need the mutex, and unlock it while they run a request or sleep.
  template <class Done>
  void help_until(Lock& lock, Caller& caller, const Done& done);
  void run_next(Lock& lock, Caller* helper);
  void step_down() noexcept;

  void serve();

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable runner_left_;
  std::condition_variable work_for_thread_;
  std::deque<std::shared_ptr<QueuedRequest>> waiting_;
  std::uint64_t submitted_ = 0;
  std::uint64_t started_ = 0;
  std::thread::id runner_;  // The thread that is running a collective, if any.
  std::size_t helpers_ =
      0;  // Threads in help_until. The background thread leaves the work to them.
  bool has_thread_ = false;
  bool polling_ = false;
  bool waited_at_once_ = false;  // Whether a helper ran the last request.
  std::uint64_t due_ = 0;        // The background thread may start requests up to this number.
};

}  // namespace symmem::engine

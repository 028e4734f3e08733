// Runs a group's collectives one at a time, in an order that all ranks share.
#pragma once

#include <condition_variable>
#include <thread>

#include "engine/order.hpp"
#include "engine/request.hpp"

namespace symmem::engine {

/// A Request that a Queue runs.
class QueuedRequest : public Request {
 public:
  using Request::Request;
  /// It may throw OrderConflict, and is then run again.
  virtual void run(Caller& caller) = 0;

  /// Tells the runner whether `run` would take only a moment. If not, it must still run soon.
  [[nodiscard]] virtual bool is_quick() { return false; }
};

/// A synchronous call runs on its caller's thread. An asynchronous one runs on a background thread,
/// unless a thread that has to wait for it gets there first. Thread-safe.
///
/// The main thread's calls simply start. Before any other, the ranks agree on which call is next
/// (pairing.hpp).
///
/// Waking the background thread costs more than a small collective. So while requests are being
/// waited for at once, it is not woken: it polls, and takes only what has been left for a whole
/// tick.
class Queue final : public Driver, public std::enable_shared_from_this<Queue> {
 public:
  Queue();

  [[nodiscard]] QueueId id() const noexcept { return id_; }

  /// Runs `body` here, when it is the turn of `call`. A request's own `run` may call it too.
  void run_now(const std::shared_ptr<QueuedCall>& call, Caller& caller,
               const std::function<void()>& body);

  /// Queues the request of `call`. If no background thread can be started, it runs here instead.
  void submit(const std::shared_ptr<QueuedCall>& call, Caller& caller);

  /// Returns once the calls that were made before have ended.
  void flush(Caller& caller);

  // These call their namesakes in CallOrder. In a forked child they do nothing.
  void attach(CallbackId parent, CallbackId callback, std::uint64_t function);
  void detach(CallbackId callback) noexcept;

  void finish(Request& request, Caller& caller) override;
  void finish_if_quick(Request& request, Caller& caller) override;
  void hurry() override;

 private:
  using Lock = std::unique_lock<std::mutex>;

  // These need the mutex, and unlock it while they run a request or a round, or sleep.
  template <class Done>
  void help_until(Lock& lock, Caller& caller, const Done& done);
  void advance(Lock& lock, Caller* helper);
  void run_request(Lock& lock, QueuedCall& call, Caller* helper);
  void choose(Lock& lock, Caller* helper);

  // These need the mutex.
  /// The call that runs next. Null if there is none, or the ranks have yet to agree on it.
  [[nodiscard]] QueuedCall* next() const;
  /// Whether there is no runner, and work that any thread can do.
  [[nodiscard]] bool can_advance() const;
  void add(const std::shared_ptr<QueuedCall>& call);
  void remove(QueuedCall& call) noexcept;
  void note_change() noexcept;
  void step_down() noexcept;

  void serve();

  QueueId id_ = 0;
  ForkGuard fork_guard_;
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable runner_left_;
  std::condition_variable work_for_thread_;
  std::condition_variable order_changed_;
  CallOrder order_;
  std::uint64_t changes_ = 0;  // It counts the changes of `order_`.

  std::optional<Clock::time_point> agreeing_since_;  // Set while the ranks must agree on a call.
  std::shared_ptr<QueuedCall> chosen_;               // The call that they have agreed on.
  // The next call fails with this instead of running. If calls could not be paired, it stays.
  std::optional<Error> failure_;

  std::uint64_t submitted_ = 0;
  std::uint64_t started_ = 0;
  std::thread::id runner_;   // The thread that is running a collective, if any.
  std::size_t helpers_ = 0;  // The background thread leaves the work to these, in help_until.
  bool has_thread_ = false;
  bool polling_ = false;
  bool waited_at_once_ = false;  // Whether a helper ran the last request.
  std::uint64_t due_ = 0;        // The background thread may start requests up to this number.
};

}  // namespace symmem::engine

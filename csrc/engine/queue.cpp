#include "engine/queue.hpp"

#include "engine/pairing.hpp"
#include "engine/threads.hpp"

namespace symmem::engine {
namespace {

constexpr std::chrono::microseconds kTick{1000};
constexpr int kQuietTicksBeforeSleeping = 4;
constexpr std::chrono::seconds kIdleBeforeEnding{1};
constexpr std::chrono::milliseconds kCheckInterruptEvery{50};
// Between two proposals, a rank that waits for a callback naps for a tenth of the wait so far.
constexpr Seconds kShortestNap{100e-6};
constexpr Seconds kLongestNap{10e-3};

/// A queued call has its own timeout and site, whichever thread runs it.
class RequestCaller final : public Caller {
 public:
  RequestCaller(const QueuedCall& call, Caller* helper) noexcept
      : Caller(call.timeout),
        site_(call.request ? call.request->site() : nullptr),
        helper_(helper) {}

  void will_block() noexcept override {
    if (helper_) helper_->will_block();
  }
  void check_interrupt() override {
    if (helper_) helper_->check_interrupt();
  }
  [[nodiscard]] std::string site() override {
    if (site_) return site_;
    return helper_ ? helper_->site() : "";
  }

 private:
  const char* site_;  // Null for a synchronous call, whose own thread is usually the helper.
  Caller* helper_;
};

}  // namespace

Queue::Queue() {
  static constinit std::atomic<QueueId> last{0};  // Relaxed: it guards nothing.
  id_ = last.fetch_add(1, std::memory_order_relaxed) + 1;
}

QueuedCall* Queue::next() const {
  if (chosen_ || order_.empty()) return chosen_.get();
  const bool known = failure_ || (!agreeing_since_ && order_.oldest_is_obvious());
  return known ? order_.oldest().get() : nullptr;
}

bool Queue::can_advance() const {
  if (runner_ != std::thread::id() || order_.empty()) return false;
  const QueuedCall* call = next();
  return !call || call->request;
}

void Queue::note_change() noexcept {
  ++changes_;
  if (agreeing_since_) order_changed_.notify_one();
}

void Queue::add(const std::shared_ptr<QueuedCall>& call) {
  order_.add(call);
  note_change();
}

void Queue::remove(QueuedCall& call) noexcept {
  const std::shared_ptr<QueuedCall> was_chosen =
      chosen_.get() == &call ? std::move(chosen_) : nullptr;
  if (failure_ && failure_->kind() != ErrorKind::asymmetry) failure_.reset();
  order_.remove(call);
}

void Queue::attach(CallbackId parent, CallbackId callback, std::uint64_t function) {
  if (fork_guard_.inherited()) return;
  const Lock lock(mutex_);
  order_.attach(parent, callback, function);
}

void Queue::detach(CallbackId callback) noexcept {
  if (fork_guard_.inherited()) return;
  const Lock lock(mutex_);
  order_.detach(callback);
  note_change();
}

void Queue::run_now(const std::shared_ptr<QueuedCall>& call, Caller& caller,
                    const std::function<void()>& body) {
  Lock lock(mutex_);
  if (runner_ == std::this_thread::get_id()) {
    lock.unlock();
    return body();
  }
  add(call);
  for (;;) {
    try {
      help_until(lock, caller,
                 [&] { return runner_ == std::thread::id() && next() == call.get(); });
    } catch (...) {
      // The peers still make this call, and would take this rank's next one for it.
      call->group->poison(Error(ErrorKind::peer_timeout,
                                "a collective was interrupted while it waited for an earlier one"));
      remove(*call);
      runner_left_.notify_all();
      throw;
    }
    runner_ = std::this_thread::get_id();
    std::exception_ptr thrown = failure_ ? std::make_exception_ptr(*failure_) : nullptr;
    lock.unlock();
    try {
      if (!thrown) body();
    } catch (const OrderConflict&) {
      lock.lock();
      agreeing_since_ = Clock::now();
      step_down();
      continue;
    } catch (...) {
      thrown = std::current_exception();
    }
    lock.lock();
    remove(*call);
    step_down();
    lock.unlock();
    if (thrown) std::rethrow_exception(thrown);
    return;
  }
}

void Queue::flush(Caller& caller) {
  Lock lock(mutex_);
  if (runner_ == std::this_thread::get_id()) return;
  help_until(lock, caller, [this, now = order_.clock()] { return order_.has_passed(now); });
}

void Queue::step_down() noexcept {
  runner_ = {};
  if (helpers_ != 0) runner_left_.notify_all();
  if (started_ < due_) work_for_thread_.notify_one();
}

void Queue::submit(const std::shared_ptr<QueuedCall>& call, Caller& caller) {
  Lock lock(mutex_);
  add(call);
  ++submitted_;
  if (!has_thread_) has_thread_ = start_thread([self = shared_from_this()] { self->serve(); });
  if (!has_thread_) {
    const std::shared_ptr<QueuedRequest> request = call->request;
    lock.unlock();
    return finish(*request, caller);
  }
  if (polling_ && waited_at_once_) return;
  due_ = submitted_;
  work_for_thread_.notify_one();
}

void Queue::hurry() {
  const Lock lock(mutex_);
  waited_at_once_ = false;
  if (std::exchange(due_, submitted_) != submitted_) work_for_thread_.notify_one();
}

void Queue::finish(Request& request, Caller& caller) {
  Lock lock(mutex_);
  if (runner_ == std::this_thread::get_id() && !request.ended()) {
    throw Error(ErrorKind::usage, request.name(),
                " was waited for inside another collective on the same group, from a finalizer or "
                "a signal handler");
  }
  help_until(lock, caller, [&] { return request.ended(); });
}

void Queue::finish_if_quick(Request& request, Caller& caller) {
  Lock lock(mutex_);
  QueuedCall* const call = next();
  if (runner_ != std::thread::id() || !call || call->request.get() != &request) return;
  runner_ = std::this_thread::get_id();
  lock.unlock();
  const bool quick = static_cast<QueuedRequest&>(request).is_quick();
  lock.lock();
  quick ? run_request(lock, *call, &caller) : step_down();
}

template <class Done>
void Queue::help_until(Lock& lock, Caller& caller, const Done& done) {
  if (done()) return;
  ++helpers_;
  const auto leave = [&] {
    if (!lock) lock.lock();
    if (--helpers_ == 0 && started_ < due_) work_for_thread_.notify_one();
  };
  try {
    do {
      if (can_advance()) {
        advance(lock, &caller);
        continue;
      }
      // The runner's request has a deadline, so this wait has one too.
      caller.will_block();
      if (runner_left_.wait_for(lock, kCheckInterruptEvery) == std::cv_status::timeout) {
        lock.unlock();
        caller.check_interrupt();
        lock.lock();
      }
    } while (!done());
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

void Queue::advance(Lock& lock, Caller* helper) {
  QueuedCall* const call = next();
  call ? run_request(lock, *call, helper) : choose(lock, helper);
}

/// Makes one proposal. If the ranks then have no call in common, a later one follows.
void Queue::choose(Lock& lock, Caller* helper) {
  if (!agreeing_since_) agreeing_since_ = Clock::now();
  const Seconds waited = Clock::now() - *agreeing_since_;
  const std::uint64_t changes = changes_;
  const Candidates candidates = order_.candidates();
  const auto is_active = [this](const std::string& thread) {
    // In this order, so that a thread which makes its call and ends meanwhile is not missed.
    if (thread_is_rival(thread, id_)) return true;
    const Lock again(mutex_);
    return order_.has_call_from(thread);
  };
  const PairingProposal proposal(candidates, /*late=*/waited > candidates.first->timeout,
                                 is_active);
  RequestCaller caller(*candidates.first, helper);
  runner_ = std::this_thread::get_id();
  lock.unlock();

  std::shared_ptr<QueuedCall> chosen;
  std::optional<Error> error;
  std::exception_ptr interruption;
  try {
    chosen = proposal.agree(caller);
  } catch (const Error& failure) {
    error = failure;
  } catch (...) {
    error.emplace(ErrorKind::peer_timeout, candidates.first->name, " was interrupted");
    interruption = std::current_exception();
  }
  lock.lock();
  if (error) chosen = candidates.first;
  if (chosen) {
    agreeing_since_.reset();
    // An interrupt may have ended a synchronous call meanwhile. That has poisoned the group.
    if (chosen->number == 0) {
      chosen_ = chosen;
      failure_ = std::move(error);
    }
  } else {
    caller.will_block();
    if (candidates.gap != Candidates::Gap::none) {
      order_changed_.wait_for(lock, std::clamp(waited / 10, kShortestNap, kLongestNap),
                              [&] { return changes_ != changes; });
    }
  }
  step_down();
  if (chosen && !interruption) return;
  lock.unlock();
  if (interruption && helper) std::rethrow_exception(interruption);
  caller.check_interrupt();
  lock.lock();
}

/// The request ends whatever happens, unless it is contested. If `helper` was interrupted, that is
/// thrown afterwards.
void Queue::run_request(Lock& lock, QueuedCall& call, Caller* helper) {
  ++started_;
  runner_ = std::this_thread::get_id();
  waited_at_once_ = helper != nullptr;
  std::optional<Error> error = failure_;
  RequestCaller caller(call, helper);
  // The request is moved out of the call, because dropping a request under the mutex could run
  // Python.
  std::shared_ptr<QueuedRequest> request = std::move(call.request);
  lock.unlock();

  std::exception_ptr interruption;
  try {
    if (!error) request->run(caller);
  } catch (const OrderConflict&) {
    lock.lock();
    --started_;
    call.request = std::move(request);
    agreeing_since_ = Clock::now();
    return step_down();
  } catch (const Error& failure) {
    error = failure;
  } catch (const std::bad_alloc&) {
    error.emplace(ErrorKind::out_of_memory, request->name(), " ran out of memory");
  } catch (...) {
    error.emplace(ErrorKind::peer_timeout, request->name(), " was interrupted");
    interruption = std::current_exception();
  }
  // The request ends before the next can start, so that Works end in the order of their calls.
  Request::end(std::move(request), std::move(error));
  lock.lock();
  remove(call);
  step_down();
  if (interruption && helper) std::rethrow_exception(interruption);
}

void Queue::serve() {
  Lock lock(mutex_);
  std::uint64_t seen = 0;  // What had been submitted at the previous tick.
  for (int quiet = 0;;) {
    while (started_ < due_ && helpers_ == 0 && can_advance()) advance(lock, nullptr);
    const bool waiting = started_ != submitted_;
    polling_ = waiting || (waited_at_once_ && quiet < kQuietTicksBeforeSleeping);
    if (!polling_) {
      quiet = 0;
      const auto submitted = [this, before = submitted_] { return submitted_ != before; };
      if (!work_for_thread_.wait_for(lock, kIdleBeforeEnding, submitted)) break;
    } else if (due_ == submitted_ && waiting) {
      // Another thread is running the queue. It wakes this one if it stops with requests left.
      polling_ = false;
      work_for_thread_.wait_for(lock, kIdleBeforeEnding);
    } else if (work_for_thread_.wait_for(lock, kTick) == std::cv_status::timeout) {
      quiet = seen == submitted_ ? quiet + 1 : 0;
      due_ = std::max(due_, std::exchange(seen, submitted_));
    }
  }
  has_thread_ = false;
}

}  // namespace symmem::engine

#include "engine/queue.hpp"

#include "engine/threads.hpp"

namespace symmem::engine {
namespace {

constexpr std::chrono::microseconds kTick{1000};
constexpr int kQuietTicksBeforeSleeping = 4;
constexpr std::chrono::seconds kIdleBeforeEnding{1};
constexpr std::chrono::milliseconds kCheckInterruptEvery{50};

/// A queued request has its own timeout and site, whichever thread runs it.
class RequestCaller final : public Caller {
 public:
  RequestCaller(const Request& request, Caller* helper) noexcept
      : Caller(request.timeout()), site_(request.site()), helper_(helper) {}

  void will_block() noexcept override {
    if (helper_) helper_->will_block();
  }
  void check_interrupt() override {
    if (helper_) helper_->check_interrupt();
  }
  [[nodiscard]] std::string site() override { return site_; }

 private:
  const char* site_;
  Caller* helper_;
};

}  // namespace

Queue::Turn::Turn(Queue& queue, Caller& caller) : queue_(queue) {
  Lock lock(queue.mutex_);
  nested_ = queue.runner_ == std::this_thread::get_id();
  if (nested_) return;
  queue.help_until(lock, caller, [&queue, earlier = queue.submitted_] {
    return queue.started_ >= earlier && queue.runner_ == std::thread::id();
  });
  queue.runner_ = std::this_thread::get_id();
}

Queue::Turn::~Turn() {
  if (nested_) return;
  const Lock lock(queue_.mutex_);
  queue_.step_down();
}

void Queue::step_down() noexcept {
  runner_ = {};
  if (helpers_ != 0) runner_left_.notify_all();
  if (started_ < due_) work_for_thread_.notify_one();
}

void Queue::submit(const std::shared_ptr<QueuedRequest>& request, Caller& caller) {
  Lock lock(mutex_);
  waiting_.push_back(request);
  ++submitted_;
  if (!has_thread_) has_thread_ = start_thread([self = shared_from_this()] { self->serve(); });
  if (!has_thread_) {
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
  if (runner_ != std::thread::id() || waiting_.empty() || waiting_.front().get() != &request)
    return;
  runner_ = std::this_thread::get_id();
  lock.unlock();
  const bool quick = static_cast<QueuedRequest&>(request).is_quick();
  lock.lock();
  quick ? run_next(lock, &caller) : step_down();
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
      if (runner_ == std::thread::id() && !waiting_.empty()) {
        run_next(lock, &caller);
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

/// Whatever happens, the request ends. If `helper` was interrupted, that is thrown afterwards.
void Queue::run_next(Lock& lock, Caller* helper) {
  std::shared_ptr<QueuedRequest> request = std::move(waiting_.front());
  waiting_.pop_front();
  ++started_;
  runner_ = std::this_thread::get_id();
  waited_at_once_ = helper != nullptr;
  lock.unlock();

  std::optional<Error> error;
  std::exception_ptr interruption;
  try {
    RequestCaller caller(*request, helper);
    request->run(caller);
  } catch (const Error& failure) {
    error = failure;
  } catch (const std::bad_alloc&) {
    error.emplace(ErrorKind::out_of_memory, request->name(), " ran out of memory");
  } catch (...) {
    error.emplace(ErrorKind::peer_timeout, request->name(), " was interrupted");
    interruption = std::current_exception();
  }
  // Before the next request can start, so that Works end in the order of their calls.
  Request::end(std::move(request), std::move(error));
  lock.lock();
  step_down();
  if (interruption && helper) std::rethrow_exception(interruption);
}

void Queue::serve() {
  Lock lock(mutex_);
  std::uint64_t seen = 0;  // What had been submitted at the previous tick.
  for (int quiet = 0;;) {
    while (started_ < due_ && helpers_ == 0 && runner_ == std::thread::id())
      run_next(lock, nullptr);
    polling_ = !waiting_.empty() || (waited_at_once_ && quiet < kQuietTicksBeforeSleeping);
    if (!polling_) {
      quiet = 0;
      const auto submitted = [this, before = submitted_] { return submitted_ != before; };
      if (!work_for_thread_.wait_for(lock, kIdleBeforeEnding, submitted)) break;
    } else if (due_ == submitted_ && !waiting_.empty()) {
      // All are due, and another thread is at work. It says if it leaves any.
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

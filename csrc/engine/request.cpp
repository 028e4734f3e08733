#include "engine/request.hpp"

#include "engine/threads.hpp"
#include "host/os.hpp"

namespace symmem::engine {

void Request::end(std::shared_ptr<Request> request, std::optional<Error> error,
                  int source) noexcept {
  request->tensors_.clear();
  request->error_ = std::move(error);
  request->source_ = source;
  std::unique_lock lock(request->mutex_);
  const bool awaited = request->state_.exchange(kEnded) == kAwaited;
  std::vector<std::function<void()>> callbacks = std::move(request->callbacks_);
  // Destroying the owner may need the GIL, for which this thread must not wait.
  Owner unwanted = request->abandoned_ ? std::move(request->owner_) : nullptr;
  lock.unlock();
  if (awaited) host::futex_wake_all(request->state_);
  for (std::function<void()>& callback : callbacks) run_elsewhere(std::move(callback));
  request.reset();
  if (unwanted) run_elsewhere([owner = std::move(unwanted)] {});
}

bool Request::sleep_until_ended(Caller& caller) {
  constexpr Seconds kLongestSleep{50e-3};
  for (std::uint32_t state = kRunning;
       state_.compare_exchange_strong(state, kAwaited) || state != kEnded;) {
    caller.will_block();
    const Seconds left = caller.time_left();
    if (left <= Seconds::zero()) return false;
    host::futex_wait(state_, kAwaited, std::min(left, kLongestSleep));
    if (!ended()) caller.check_interrupt();
    state = kRunning;
  }
  return true;
}

bool Request::on_end(std::function<void()> callback) {
  const std::scoped_lock lock(mutex_);
  if (ended()) return false;
  callbacks_.push_back(std::move(callback));
  return true;
}

void Request::release_owner() noexcept {
  Owner owner;  // Destroyed after the lock.
  const std::scoped_lock lock(mutex_);
  owner.swap(owner_);
}

bool Request::abandoned() {
  const std::scoped_lock lock(mutex_);
  return abandoned_;
}

void Request::abandon() noexcept {
  Owner owner;  // Destroyed after the lock.
  const std::scoped_lock lock(mutex_);
  abandoned_ = true;
  if (ended()) owner.swap(owner_);
}

}  // namespace symmem::engine

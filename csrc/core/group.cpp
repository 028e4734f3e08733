#include "core/group.hpp"

namespace symmem {

Group::Group(int rank, std::vector<int> world_ranks, std::shared_ptr<Exchange> exchange)
    : rank_(rank),
      world_ranks_(std::move(world_ranks)),
      exchange_(std::move(exchange)),
      payloads_(world_ranks_.size()) {}

std::shared_ptr<Exchange> Group::exchange() const {
  if (inherited()) return nullptr;
  const std::scoped_lock lock(mutex_);
  return exchange_;
}

void Group::check_not_poisoned() const {
  if (!poisoned() || !cause_) return;
  throw Error(cause_->kind(), "this group takes no more collectives; create a new one. Earlier, ",
              cause_->what());
}

void Group::poll_peers() {
  try {
    if (const std::shared_ptr<Exchange> open = exchange()) open->check_peers();
  } catch (const Error& error) {
    poison(error);
  }
}

void Group::poison(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  if (cause_) return;
  cause_ = cause;
  poisoned_.store(true, std::memory_order_release);
  if (exchange_) exchange_->abandon(cause.kind());
}

void Group::close(const Error& why) noexcept {
  if (inherited()) return;
  {
    const std::scoped_lock lock(mutex_);
    if (!closed_because_) closed_because_ = why;
  }
  close();
}

void Group::close() noexcept {
  if (inherited()) return;
  std::shared_ptr<Exchange> exchange;  // It outlives the lock: its destructor may run Python.
  const std::scoped_lock lock(mutex_);
  exchange.swap(exchange_);
  if (exchange) exchange->abandon(ErrorKind::usage);
}

}  // namespace symmem

#include "core/watch.hpp"

#include <memory>
#include <new>

namespace symmem {

/// The process's observer, which passes each change to the open Watches. Never destroyed.
class Watch::Hub final : public HeapObserver {
 public:
  static Hub& of_this_process() {
    // Release and acquire publish a hub. An inherited one is abandoned: its mutex may be locked.
    static std::atomic<Hub*> current{nullptr};
    Hub* known = current.load(std::memory_order_acquire);
    if (known && !known->fork_guard_.inherited()) return *known;
    auto fresh = std::make_unique<Hub>();
    const bool first =
        current.compare_exchange_strong(known, fresh.get(), std::memory_order_acq_rel);
    return first ? *fresh.release() : *known;
  }

  void add(Watch& watch) {
    const std::lock_guard lock(mutex_);
    watches_.push_back(&watch);
    installed.store(this, std::memory_order_release);
  }

  void remove(Watch& watch) noexcept {
    const std::lock_guard lock(mutex_);
    std::erase(watches_, &watch);
    if (watches_.empty()) installed.store(nullptr, std::memory_order_release);
  }

  void changed(const std::string& device, const Allocation& allocation,
               const Stats& stats) noexcept override {
    if (fork_guard_.inherited()) return;
    const std::lock_guard lock(mutex_);
    for (Watch* watch : watches_) {
      try {
        watch->changed(device, allocation, stats);
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a release cannot fail.
      }
    }
  }

 private:
  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::vector<Watch*> watches_;
};

Watch::Watch(std::size_t capacity) : hub_(Hub::of_this_process()), journal_(capacity) {
  hub_.add(*this);
}

void Watch::seed(const std::string& device, const Stats& stats) {
  edit([&](Journal&) {
    devices_.try_emplace(device, Figures{stats.active_bytes, stats.reserved_bytes});
    add_up_devices();
  });
}

void Watch::changed(const std::string& device, const Allocation& allocation, const Stats& stats) {
  edit([&](Journal& journal) {
    const auto id = static_cast<BufferId>(allocation.id);
    if (allocation.state != State::active) {
      journal.end(id);
    } else if (!allocation.internal) {
      journal.step({}, {});
      journal.begin(
          {.id = id, .nbytes = allocation.nbytes, .device = device, .origin = allocation.origin});
    }
    devices_[device] = {stats.active_bytes, stats.reserved_bytes};
    add_up_devices();
  });
}

void Watch::add_up_devices() {
  Figures total;
  for (const auto& [device, figures] : devices_) {
    total = {total.active + figures.active, total.reserved + figures.reserved};
  }
  journal_.set_symmetric(total.active, total.reserved);
}

void Watch::close() noexcept {
  if (fork_guard_.inherited()) return;
  hub_.remove(*this);
  edit([this](Journal&) { closed_at_ = Clock::now(); });
}

Summary Watch::summary() const {
  if (fork_guard_.inherited()) return {};
  const std::lock_guard lock(mutex_);
  Summary summary = journal_.summary();
  if (closed_at_) {
    summary.now.nanoseconds = std::chrono::nanoseconds(closed_at_->time_since_epoch()).count();
  }
  return summary;
}

}  // namespace symmem

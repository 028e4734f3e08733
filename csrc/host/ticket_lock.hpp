// Puts the atomic operations on one process's memory in an order that the race checker can know.
#pragma once

#include "host/doorbell.hpp"

namespace symmem::host {

/// A lock and a counter in shared memory. Nothing uses it unless races are being checked.
///
/// Unlike a classic ticket lock, it issues a ticket only after entry and serves waiters in no fixed
/// order. A waiter can thus give up without leaving a gap in the numbers.
class TicketLock {
 public:
  /// Takes the lock, or returns false at the caller's timeout. `inspect` may throw to give up.
  template <class Inspect>
  [[nodiscard]] bool enter(Caller& caller, const Inspect& inspect) {
    return doorbell_.wait(caller, [this] { return !taken_ && !taken_.exchange(true); }, inspect);
  }

  /// Only the lock's holder may call this. Tickets count up from 0, without gaps.
  std::uint64_t take_ticket() noexcept { return tickets_++; }

  void leave() noexcept {
    taken_ = false;
    doorbell_.ring();
  }

  /// The owner calls this while nobody uses the lock, since an earlier user may have died with it.
  void reset() noexcept {
    tickets_ = 0;
    leave();
  }

 private:
  Doorbell doorbell_;
  // Sequentially consistent: this flag guards `tickets_`, and pairs with the Doorbell.
  std::atomic<bool> taken_;
  std::uint64_t tickets_;
};

}  // namespace symmem::host

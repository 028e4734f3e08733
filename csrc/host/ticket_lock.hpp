// Puts the atomic operations on one process's memory in an order that the race checker can know.
#pragma once

#include "host/doorbell.hpp"

namespace symmem::host {

/// A lock and a counter in shared memory. Nothing uses it unless races are being checked.
///
/// It is not a ticket lock, so that a waiter can give up without leaving a gap.
class TicketLock {
 public:
  /// As Doorbell::wait.
  template <class Inspect>
  [[nodiscard]] bool enter(Caller& caller, const Inspect& inspect) {
    return doorbell_.wait(caller, [this] { return !taken_ && !taken_.exchange(true); }, inspect);
  }

  /// For the one who has entered. Tickets count up from 0, without gaps.
  std::uint64_t take_ticket() noexcept { return tickets_++; }

  void leave() noexcept {
    taken_ = false;
    doorbell_.ring();
  }

  /// For the owner, while nobody is using it. An earlier user may have died inside.
  void reset() noexcept {
    tickets_ = 0;
    leave();
  }

 private:
  Doorbell doorbell_;
  std::atomic<bool>
      taken_;  // Sequentially consistent: it guards `tickets_`, and pairs with the bell.
  std::uint64_t tickets_;
};

}  // namespace symmem::host

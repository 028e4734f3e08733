// A set of ranks that make collective calls together.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "core/exchange.hpp"
#include "core/process.hpp"

namespace symmem {

/// State is keyed by a Group object, never by a name. An allocation keeps the groups that share
/// it, so a closed Group object can live on, but it holds no descriptor or mapping.
class Group {
 public:
  /// `world_ranks` gives each member's rank in the world, for reports.
  Group(int rank, std::vector<int> world_ranks, std::shared_ptr<Exchange> exchange);

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return static_cast<int>(world_ranks_.size()); }
  [[nodiscard]] int world_rank(int rank) const {
    return world_ranks_.at(static_cast<std::size_t>(rank));
  }
  [[nodiscard]] const std::vector<int>& world_ranks() const noexcept { return world_ranks_; }
  /// The number of rounds that this rank has begun. Between calls it is equal on all ranks. Read it
  /// only while no collective is in progress.
  [[nodiscard]] std::uint64_t rounds() const noexcept { return rounds_; }
  /// A counter that rises when all ranks have joined a collective, and again when that ends. So it
  /// is odd while a collective is under way. Any thread may read it.
  [[nodiscard]] std::uint64_t progress() const noexcept {
    return progress_.load(std::memory_order_relaxed);
  }
  [[nodiscard]] bool inherited() const noexcept { return fork_guard_.inherited(); }
  [[nodiscard]] bool closed() const { return exchange() == nullptr; }
  [[nodiscard]] bool poisoned() const noexcept { return poisoned_.load(std::memory_order_acquire); }

  [[nodiscard]] bool lost_a_peer() const noexcept {
    return poisoned() && cause_ && cause_->kind() == ErrorKind::peer_lost;
  }

  /// Returns null once the group is closed, and in a forked child.
  [[nodiscard]] std::shared_ptr<Exchange> exchange() const;

  /// Throws if an earlier collective timed out, was interrupted or lost a peer.
  void check_not_poisoned() const;

  /// Poisons the group here too, if a peer is known to have given up on it. Never waits.
  void poll_peers();

  /// Refuses all further collectives because of `cause`, and tells the peers.
  void poison(const Error& cause);

  /// Leaves the group without waiting for anybody. Allocations shared in it stay valid.
  void close() noexcept;
  /// Leaves the group as above, and makes a collective that is in progress fail with `why`.
  void close(const Error& why) noexcept;

 private:
  friend class Collective;

  const int rank_;
  const std::vector<int> world_ranks_;
  ForkGuard fork_guard_;

  mutable std::mutex mutex_;  // Guards the next three; never held while waiting.
  std::shared_ptr<Exchange> exchange_;
  std::optional<Error> closed_because_;
  std::optional<Error> cause_;
  std::atomic<bool> poisoned_{false};  // Release and acquire publish cause_, which is written once.

  // The group's lock: the thread whose collective is in progress. It is not a mutex, because a wait
  // for it needs a deadline. Acquire and release hand over the exchange and the members below.
  std::atomic<std::thread::id> lock_owner_;
  std::vector<Bytes> payloads_;
  std::uint64_t rounds_ = 0;
  std::atomic<std::uint64_t> progress_{0};  // Relaxed: it guards nothing.
};

}  // namespace symmem

// MemPool and its cache. Nothing else in symmem keeps a block after all sharers have released it.
#pragma once

#include <map>
#include <vector>

#include "core/allocation.hpp"

namespace symmem {

class Heap;

/// A pool's cached allocations, which the Registry still owns. The heap's mutex guards it.
class Cache {
 public:
  /// Caches an allocation. Returns false if there is no memory for the cache's own index.
  bool put(Allocation& allocation) noexcept;

  /// Removes and returns the smallest block that holds `size` and wastes at most a quarter of
  /// that; among equals, the one cached last. Equal histories give equal picks on all ranks.
  Allocation* take(std::size_t size) noexcept;

  void erase(const Allocation& allocation) noexcept;

  template <class Visit>
  void drain(const Visit& visit) noexcept {
    for (const auto& [size, cached] : by_size_) {
      for (Allocation* allocation : cached) visit(*allocation);
    }
    by_size_.clear();
  }

  /// In a collective heap: the serial of the pool's first allocation, which names it to all ranks.
  std::uint64_t serial = 0;

  /// A request to empty or drop the pool, which waits while a collective allocation is under way.
  enum class PendingAction : std::uint8_t { none, empty, drop };
  PendingAction pending_action = PendingAction::none;

 private:
  std::map<std::size_t, std::vector<Allocation*>> by_size_;
};

/// The user's handle on a pool. Dropping it empties the cache; live allocations stay valid.
class MemPool {
 public:
  explicit MemPool(Heap& heap);
  MemPool(const MemPool&) = delete;
  MemPool& operator=(const MemPool&) = delete;
  ~MemPool();

  [[nodiscard]] Heap& heap() const noexcept { return heap_; }
  [[nodiscard]] PoolId id() const noexcept { return id_; }

  /// Gives up the cached blocks, and the pending ones that would have joined them. Local.
  void empty_cache() const;

 private:
  Heap& heap_;
  const PoolId id_;
};

}  // namespace symmem

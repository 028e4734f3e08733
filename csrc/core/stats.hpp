// A heap's figures, and a way to watch them change.
#pragma once

#include <atomic>
#include <cstddef>

#include "core/allocation.hpp"

namespace symmem {

/// Internal allocations count in `internal_bytes` and `reserved_bytes` only, in any state.
struct Stats {
  std::size_t active_allocations = 0;
  std::size_t pending_allocations = 0;
  std::size_t active_bytes = 0;  ///< This and its peak are sizes as requested, not whole blocks.
  std::size_t peak_active_bytes = 0;
  std::size_t pending_bytes = 0;
  std::size_t cached_bytes = 0;
  std::size_t internal_bytes = 0;
  std::size_t reserved_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  std::size_t heap_bytes = 0;
};

/// Sees every allocation of every heap enter each state.
class HeapObserver {
 public:
  HeapObserver() = default;
  HeapObserver(const HeapObserver&) = delete;
  HeapObserver& operator=(const HeapObserver&) = delete;
  virtual ~HeapObserver() = default;

  /// Runs under the heap's mutex, on any thread, with or without the GIL. `stats` already
  /// includes the change. A cached block that is handed out again ends as `freed` under its old id.
  virtual void changed(const std::string& device, const Allocation& allocation,
                       const Stats& stats) noexcept = 0;

  /// The process's observer, if any, which is never destroyed. Release and acquire publish it.
  static inline std::atomic<HeapObserver*> installed{nullptr};
};

}  // namespace symmem

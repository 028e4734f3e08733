// The owner of every Allocation of one heap, and the only place where its figures change.
#pragma once

#include <memory>
#include <string>

#include "core/bucket_map.hpp"
#include "core/stats.hpp"

namespace symmem {

/// Not thread-safe: the Heap locks around it.
class Registry {
 public:
  explicit Registry(std::string device) : device_(std::move(device)) {}

  /// Takes ownership of a new, active allocation. If this throws, nothing has changed.
  Allocation& add(std::unique_ptr<Allocation> allocation);

  /// Moves an allocation to `pending` or `cached`.
  void move_to(State state, Allocation& allocation) noexcept;

  /// Destroys an allocation, and returns the block that it had.
  Block remove(Allocation& allocation) noexcept;

  [[nodiscard]] Allocation* find(AllocationId id) const noexcept;

  /// The allocation whose data includes `address`, or ends at it.
  [[nodiscard]] Allocation* find_at(const std::byte* address) const noexcept;

  /// The allocation whose block includes `address`, which may thus be in the signal pad.
  [[nodiscard]] Allocation* find_with_pad(const std::byte* address) const noexcept;

  /// The site of a released allocation that was at `address`, or null. Of those that have been
  /// freed, only the last few that had a rendezvous are remembered.
  [[nodiscard]] const char* released_at(const std::byte* address) const noexcept;

  /// Every allocation, oldest first.
  [[nodiscard]] std::vector<Allocation*> all() const;

  [[nodiscard]] std::size_t size() const noexcept { return owned_.size(); }
  [[nodiscard]] const std::string& device() const noexcept { return device_; }
  [[nodiscard]] const Stats& stats() const noexcept { return stats_; }
  void reset_peaks() noexcept;

  /// Counts memory that the library holds outside any block; negative when it is given back.
  void add_overhead(std::ptrdiff_t bytes) noexcept;
  [[nodiscard]] std::size_t overhead() const noexcept { return overhead_; }
  [[nodiscard]] std::size_t block_bytes() const noexcept {
    return stats_.reserved_bytes - overhead_;
  }

 private:
  struct Freed {
    std::uintptr_t address = 0;
    std::size_t size = 0;
    const char* site = nullptr;
  };

  void count(const Allocation& allocation, bool entering) noexcept;
  void announce(const Allocation& allocation) const noexcept;

  const std::string device_;
  BucketMap<std::unique_ptr<Allocation>, 7> owned_;  // By id, 128 to a bucket.
  BucketMap<Allocation*, 20> by_address_;            // 1 MiB to a bucket.
  Stats stats_;
  std::size_t overhead_ = 0;
  std::array<Freed, 64> freed_{};  // A ring buffer of the latest freed blocks.
  std::size_t freed_count_ = 0;
};

}  // namespace symmem

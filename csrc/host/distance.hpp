// Tells whether a peer's core is near this one or far from it.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "core/caller.hpp"

namespace symmem::host {

/// Near cores share a cache.
enum class Distance : std::uint8_t { near, far };

/// A word in shared memory that one rank writes, only so that a peer can time its load. It must lie
/// away from what that peer reads otherwise, or a prefetcher would have fetched it already.
struct Beacon {
  /// `value` differs from the last one.
  void light(std::uint64_t value) noexcept { word.store(value, std::memory_order_relaxed); }

  alignas(128) std::atomic<std::uint64_t> word;  // Relaxed: it publishes nothing.
};

/// Follows the distance to one peer. A wrong answer costs only time, since the tuners time the
/// transfers too.
class Rangefinder {
 public:
  [[nodiscard]] Distance distance() const noexcept { return distance_; }

  /// Times a load, if one is due. It counts only if the peer has lit its beacon since the last.
  void sample(const Beacon& beacon) noexcept {
    const Clock::time_point start = Clock::now();
    if (!is_due(start)) return;
    // The address depends on the time, so that the processor cannot begin the load early.
    const auto zero = static_cast<std::uint64_t>(start.time_since_epoch().count()) >> 63U;
    const std::uint64_t value = (&beacon + zero)->word.load(std::memory_order_relaxed);
    const Clock::time_point end = Clock::now();
    if (std::exchange(last_value_, value) != value) record(end - start, end);
  }

  [[nodiscard]] bool is_due(Clock::time_point now) const noexcept {
    return doubts_ != 0 || now - sampled_ >= kBetweenSamples;
  }

  void record(Clock::duration load, Clock::time_point now) noexcept {
    const Distance seen = load < kFarLoad ? Distance::near : Distance::far;
    sampled_ = now;
    doubts_ = seen == distance_ ? 0 : (doubts_ + 1) % kSamplesToMove;
    if (doubts_ == 0) distance_ = seen;
  }

 private:
  /// With the clock's own time, a load takes under 100 ns in an EPYC's die, and over 150 between.
  static constexpr std::chrono::nanoseconds kFarLoad{125};
  static constexpr std::chrono::microseconds kBetweenSamples{100};
  /// One sample may have been interrupted, or prefetched.
  static constexpr int kSamplesToMove = 3;

  Distance distance_ = Distance::near;
  int doubts_ = 0;  // The latest samples in a row that showed the other distance.
  Clock::time_point sampled_{};
  std::uint64_t last_value_ = 0;
};

}  // namespace symmem::host

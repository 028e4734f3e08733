// How a rank waits for its peers on the same host: spin, then yield, then sleep.
#pragma once

#include <algorithm>
#include <thread>

#include "host/os.hpp"

namespace symmem::host {

inline void cpu_relax() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// A process sleeps on its Doorbell, which is in shared memory. Whoever changes something that the
/// process may be waiting for rings the bell, which costs one read unless a thread is asleep.
///
/// A waiter counts itself in `sleepers_` before its last poll, and a ringer reads `sleepers_` after
/// its change. If the change and the poll are sequentially consistent too, no wake-up is lost:
/// either the poll sees the change, or the ringer sees the sleeper and wakes it.
class alignas(64) Doorbell {
 public:
  static constexpr int kSpins = 100;

  void ring() noexcept {
    if (sleepers_.load() == 0) return;
    rings_.fetch_add(1);
    futex_wake_all(rings_);
  }

  /// Returns true once `ready()` does, and then calls it no more. Returns false at the caller's
  /// timeout. `inspect()` runs before each sleep, and may throw to give up.
  template <class Ready, class Inspect>
  [[nodiscard]] bool wait(Caller& caller, const Ready& ready, const Inspect& inspect) {
    if (spin(ready)) return true;
    caller.will_block();
    // Yielding lets the awaited rank run on a crowded machine. If it returns at once, nobody else
    // wants this core, and spinning sees the change sooner than a system call would.
    for (Clock::time_point start = Clock::now(), now = start; now - start < kYieldFor;
         now = Clock::now()) {
      std::this_thread::yield();
      if (Clock::now() - now < kIdleYield ? spin(ready) : ready()) return true;
    }
    for (Seconds nap = kFirstNap;; nap = std::min(2 * nap, kLongestNap)) {
      caller.check_interrupt();
      inspect();
      const Seconds left = caller.time_left();
      if (left <= Seconds::zero()) return ready();
      const CountedSleeper sleeper(sleepers_);
      const std::uint32_t rings = rings_.load();
      if (ready()) return true;
      futex_wait(rings_, rings, std::min(nap, left));
      if (ready()) return true;
    }
  }

 private:
  template <class Ready>
  [[nodiscard]] static bool spin(const Ready& ready) {
    for (int spins = 0; spins < kSpins; ++spins) {
      if (ready()) return true;
      cpu_relax();
    }
    return false;
  }

  static constexpr Seconds kYieldFor{500e-6};
  static constexpr Seconds kIdleYield{1e-6};
  // Each sleep has a time limit, because nobody rings when a peer dies or when a user's own code
  // writes to a signal pad.
  static constexpr Seconds kFirstNap{1e-3};
  static constexpr Seconds kLongestNap{50e-3};

  struct CountedSleeper {
    explicit CountedSleeper(std::atomic<std::uint32_t>& sleepers) noexcept : count(sleepers) {
      ++count;
    }
    CountedSleeper(const CountedSleeper&) = delete;
    CountedSleeper& operator=(const CountedSleeper&) = delete;
    ~CountedSleeper() { --count; }
    std::atomic<std::uint32_t>& count;
  };

  std::atomic<std::uint32_t> rings_;
  std::atomic<std::uint32_t> sleepers_;
};

}  // namespace symmem::host

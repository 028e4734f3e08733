// Tells objects that a forked child inherited from objects that it made.
#pragma once

#include <atomic>

namespace symmem {

/// An inherited object describes the parent's memory, and its mutexes may be locked for ever, so
/// the child must leave it alone.
class ForkGuard {
 public:
  ForkGuard() noexcept;

  [[nodiscard]] bool inherited() const noexcept {
    return forks_at_birth_ != forks.load(std::memory_order_relaxed);
  }

 private:
  // Relaxed: it changes only inside fork(), when the child has a single thread.
  static inline std::atomic<unsigned> forks{0};
  unsigned forks_at_birth_;
};

}  // namespace symmem

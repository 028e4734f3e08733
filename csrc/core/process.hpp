// What happens to native state at fork(). process.cpp has the library's only fork handler.
#pragma once

#include <atomic>
#include <mutex>

namespace symmem {

/// A member that tells whether its object was inherited from the parent of a forked child. Such an
/// object describes the parent's memory, and its mutexes may be locked for ever, so the child must
/// leave it alone.
class ForkGuard {
 public:
  [[nodiscard]] bool inherited() const noexcept {
    return forks_at_birth_ != forks.load(std::memory_order_relaxed);
  }

 private:
  friend struct ForkHandler;

  // Relaxed: it changes only inside fork(), when the child has a single thread.
  static std::atomic<unsigned> forks;
  unsigned forks_at_birth_ = forks.load(std::memory_order_relaxed);
};

/// Guards the little process-wide state that a forked child goes on using. fork() takes it, so the
/// child never finds it locked or that state half changed. Take no other lock while holding it.
std::mutex& fork_mutex() noexcept;

/// Has a forked child close `*fd` and set it to -1, until `keep_on_fork(fd)`. Both need
/// `fork_mutex()`; hold it from before the descriptor is opened, so that no fork comes between.
void close_on_fork(int* fd);
void keep_on_fork(int* fd) noexcept;

}  // namespace symmem

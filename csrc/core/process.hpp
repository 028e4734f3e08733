// What happens to native state at fork(). process.cpp has the library's only fork handler.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>

namespace symmem {

/// A member that tells whether its object was inherited from the parent of a forked child. Such an
/// object describes the parent's memory, and unless it has ForkHooks its mutexes may be locked for
/// ever, so the child must leave it alone.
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

/// Runs two functions around every fork(), for an object that a forked child goes on using. Make
/// and destroy it while holding no lock that those functions take.
class ForkHooks {
 public:
  /// The order in which `before` runs, which is the lock order.
  enum class Stage : std::uint8_t { heap, endpoint };

  /// `before` takes the object's locks, and `after` drops them in both processes. If `before` then
  /// throws, the child cannot be kept safe: it prints the error and exits before any of it runs.
  ForkHooks(Stage stage, std::function<void()> before, std::function<void(bool in_child)> after);
  ForkHooks(const ForkHooks&) = delete;
  ForkHooks& operator=(const ForkHooks&) = delete;
  ~ForkHooks();

 private:
  friend struct ForkHandler;

  const Stage stage_;
  const std::function<void()> before_;
  const std::function<void(bool)> after_;
};

/// Guards the little process-wide state that a forked child goes on using. fork() takes it, so the
/// child never finds it locked or that state half changed. Take no other lock while holding it.
std::mutex& fork_mutex() noexcept;

/// Has a forked child close `*fd` and set it to -1, until `keep_on_fork(fd)`. Both need
/// `fork_mutex()`; hold it from before the descriptor is opened, so that no fork comes between.
void close_on_fork(int* fd);
void keep_on_fork(int* fd) noexcept;

}  // namespace symmem

#include "core/process.hpp"

#include <pthread.h>
#include <unistd.h>

#include <set>
#include <utility>

namespace symmem {

constinit std::atomic<unsigned> ForkGuard::forks{0};

struct ForkHandler {
  static constinit inline std::mutex mutex;
  // Made at first use, under the mutex. Never destroyed: a thread may fork during exit.
  static constinit inline std::set<int*>* descriptors = nullptr;

  static void prepare() noexcept { mutex.lock(); }
  static void in_parent() noexcept { mutex.unlock(); }
  static void in_child() noexcept {
    ForkGuard::forks.fetch_add(1, std::memory_order_relaxed);
    if (descriptors) {
      for (int* fd : *descriptors) ::close(std::exchange(*fd, -1));
    }
    mutex.unlock();
  }
};

namespace {

// Registered as the library loads. A lazy static would do it behind a guard variable, which a fork
// at the wrong moment would leave locked in the child.
[[maybe_unused]] const int fork_handler_registered =
    ::pthread_atfork(ForkHandler::prepare, ForkHandler::in_parent, ForkHandler::in_child);

}  // namespace

std::mutex& fork_mutex() noexcept { return ForkHandler::mutex; }

void close_on_fork(int* fd) {
  if (!ForkHandler::descriptors) ForkHandler::descriptors = new std::set<int*>;
  ForkHandler::descriptors->insert(fd);
}

void keep_on_fork(int* fd) noexcept { ForkHandler::descriptors->erase(fd); }

}  // namespace symmem

#include "core/process.hpp"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <set>
#include <tuple>
#include <utility>

namespace symmem {

constinit std::atomic<unsigned> ForkGuard::forks{0};

struct ForkHandler {
  static constinit inline std::mutex mutex;
  // This set is made at first use, under the mutex, and never freed: a thread may fork during exit.
  static constinit inline std::set<int*>* descriptors = nullptr;

  // This mutex guards the members below, and comes before every lock that a hook takes.
  static constinit inline std::mutex hooks_mutex;
  static constinit inline std::array<char, 256> failure{};  // What a hook threw, in this fork.

  static auto& hooks() {
    static constinit std::set<std::pair<ForkHooks::Stage, const ForkHooks*>>* all = nullptr;
    if (!all) all = new std::remove_pointer_t<decltype(all)>;  // Never freed, for the same reason.
    return *all;
  }

  static void prepare() noexcept {
    hooks_mutex.lock();
    failure[0] = '\0';
    for (const auto& [stage, each] : hooks()) {
      try {
        each->before_();
      } catch (const std::exception& error) {
        std::ignore = std::snprintf(failure.data(), failure.size(), "%s", error.what());
      }
    }
    mutex.lock();
  }

  static void finish(bool in_child) noexcept {
    mutex.unlock();
    for (const auto& [stage, each] : hooks()) each->after_(in_child);
    hooks_mutex.unlock();
  }

  static void in_parent() noexcept { finish(/*in_child=*/false); }

  static void in_child() noexcept {
    if (failure[0] != '\0') {
      ::dprintf(STDERR_FILENO,
                "symmem: this forked child exits, since it cannot hold on to the symmetric tensors "
                "that it inherited: %s\n",
                failure.data());
      ::_exit(1);
    }
    ForkGuard::forks.fetch_add(1, std::memory_order_relaxed);
    if (descriptors) {
      for (int* fd : *descriptors) ::close(std::exchange(*fd, -1));
    }
    finish(/*in_child=*/true);
  }
};

namespace {

// The handler is registered as the library loads. A lazy static would do that behind a guard
// variable, which a fork at the wrong moment would leave locked in the child.
[[maybe_unused]] const int fork_handler_registered =
    ::pthread_atfork(ForkHandler::prepare, ForkHandler::in_parent, ForkHandler::in_child);

}  // namespace

ForkHooks::ForkHooks(Stage stage, std::function<void()> before, std::function<void(bool)> after)
    : stage_(stage), before_(std::move(before)), after_(std::move(after)) {
  const std::scoped_lock lock(ForkHandler::hooks_mutex);
  ForkHandler::hooks().emplace(stage_, this);
}

ForkHooks::~ForkHooks() {
  const std::scoped_lock lock(ForkHandler::hooks_mutex);
  ForkHandler::hooks().erase({stage_, this});
}

std::mutex& fork_mutex() noexcept { return ForkHandler::mutex; }

void close_on_fork(int* fd) {
  if (!ForkHandler::descriptors) ForkHandler::descriptors = new std::set<int*>;
  ForkHandler::descriptors->insert(fd);
}

void keep_on_fork(int* fd) noexcept { ForkHandler::descriptors->erase(fd); }

}  // namespace symmem

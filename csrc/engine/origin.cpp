#include "engine/origin.hpp"

#include <optional>
#include <set>

#include "core/process.hpp"

namespace symmem::engine {
namespace {

// Release and acquire publish the directory's functions to the threads that call them.
constinit std::atomic<const ThreadDirectory*> thread_directory{nullptr};

struct KnownThread {
  std::string name;
  std::set<QueueId> entered{};
  ForkGuard fork_guard{};  // The thread that forks is the child's main one.
};

std::optional<KnownThread>& known_thread() noexcept {
  thread_local std::optional<KnownThread> known;
  return known;
}

}  // namespace

CallOrigin CallOrigin::of_this_thread(QueueId queue) {
  if (const CallbackId callback = running_callback()) return {.callback = callback};
  const ThreadDirectory* directory = thread_directory.load(std::memory_order_acquire);
  if (!directory) return {};
  std::optional<KnownThread>& known = known_thread();
  if (known && known->fork_guard.inherited()) known.reset();
  if (known && (known->name.empty() || known->entered.contains(queue)))
    return {.thread = known->name};
  CallOrigin origin = directory->enter(queue);
  if (!known) known = KnownThread{origin.thread};
  known->entered.insert(queue);
  return origin;
}

void forget_thread() noexcept { known_thread().reset(); }

CallbackId& running_callback() noexcept {
  thread_local CallbackId callback = kNoCallback;
  return callback;
}

void set_thread_directory(const ThreadDirectory* directory) noexcept {
  thread_directory.store(directory, std::memory_order_release);
}

bool thread_is_rival(const std::string& name, QueueId queue) {
  const ThreadDirectory* directory = thread_directory.load(std::memory_order_acquire);
  return directory && directory->is_rival(name, queue);
}

}  // namespace symmem::engine

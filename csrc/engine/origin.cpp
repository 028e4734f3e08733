#include "engine/origin.hpp"

#include <optional>

#include "core/process.hpp"

namespace symmem::engine {
namespace {

// Release and acquire publish what it points to.
constinit std::atomic<const ThreadDirectory*> thread_directory{nullptr};

struct KnownName {
  std::string name;
  ForkGuard fork_guard{};  // The thread that forks is the child's main one.
};

}  // namespace

Origin Origin::of_this_thread() {
  if (const CallbackId callback = running_callback()) return {.callback = callback};
  const ThreadDirectory* directory = thread_directory.load(std::memory_order_acquire);
  if (!directory) return {};
  thread_local std::optional<KnownName> known;
  if (!known || known->fork_guard.inherited()) known = KnownName{directory->own_name()};
  return {.thread = known->name};
}

CallbackId& running_callback() noexcept {
  thread_local CallbackId callback = kNoCallback;
  return callback;
}

void set_thread_directory(const ThreadDirectory* directory) noexcept {
  thread_directory.store(directory, std::memory_order_release);
}

bool thread_is_busy(const std::string& name) {
  const ThreadDirectory* directory = thread_directory.load(std::memory_order_acquire);
  return directory && directory->is_busy(name);
}

}  // namespace symmem::engine

// Where in the program a call comes from: a future's callback, or else a thread.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace symmem::engine {

/// Names one attachment of a callback to a future, within this process.
using CallbackId = std::uint64_t;
constexpr CallbackId kNoCallback = 0;

/// Names one group's queue, within this process.
using QueueId = std::uint64_t;

struct CallOrigin {
  /// Finds the origin of a call to `queue`. It may run Python, so hold no lock.
  static CallOrigin of_this_thread(QueueId queue);

  CallbackId callback = kNoCallback;
  std::string thread{};    ///< The thread's name: empty for the main one, and in a callback.
  bool displaced = false;  ///< Whether a peer's thread of this name has already made the call.
};

/// The innermost callback that this thread is running.
CallbackId& running_callback() noexcept;

/// What only the front end's language knows about threads. Each task of a thread pool counts as a
/// thread. Both functions may run Python.
struct ThreadDirectory {
  /// Registers this thread at its first call to a queue, and returns that call's origin.
  std::function<CallOrigin(QueueId)> enter;
  /// Whether this rank has a thread of this name at work on the queue. It may wait to find out.
  std::function<bool(const std::string&, QueueId)> is_rival;
};

/// Until this is called, every thread counts as the main one. `directory` must never be destroyed.
void set_thread_directory(const ThreadDirectory* directory) noexcept;

/// From now on this thread counts as another, because it has begun or ended a pool's task.
void forget_thread() noexcept;

/// Asks ThreadDirectory::is_rival. Without a directory, the answer is no.
bool thread_is_rival(const std::string& name, QueueId queue);

}  // namespace symmem::engine

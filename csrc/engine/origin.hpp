// Where in the program a call comes from: a future's callback, or else a thread.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace symmem::engine {

/// Names one attachment of a callback to a future, within this process.
using CallbackId = std::uint64_t;
constexpr CallbackId kNoCallback = 0;

struct Origin {
  /// It may run Python, so hold no lock.
  static Origin of_this_thread();

  CallbackId callback = kNoCallback;
  std::string thread{};  ///< Its name. It is empty for the main thread, and inside a callback.
};

/// The innermost callback that this thread is running.
CallbackId& running_callback() noexcept;

/// What only the front end's language knows about threads. Both functions may run Python.
struct ThreadDirectory {
  std::function<std::string()> own_name;
  /// Whether a thread of this name is alive, and is not a pool's idle worker.
  std::function<bool(const std::string&)> is_busy;
};

/// Until this is called, every thread counts as the main one. `directory` must never be destroyed.
void set_thread_directory(const ThreadDirectory* directory) noexcept;

/// As ThreadDirectory::is_busy.
bool thread_is_busy(const std::string& name);

}  // namespace symmem::engine

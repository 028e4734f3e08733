// The engine's background threads. A forked child starts with none.
#pragma once

#include <functional>

#include "core/caller.hpp"

namespace symmem::engine {

/// Runs `work` on a new thread, which takes no signals. Returns false if no thread can be started.
[[nodiscard]] bool start_thread(std::function<void()> work) noexcept;

/// Runs `task` on one of a few threads that may block, take the GIL and run users' code. Tasks may
/// wait for each other. If there is no such thread and none can be started, it runs here.
void run_elsewhere(std::function<void()> task) noexcept;

/// Waits for the tasks given to `run_elsewhere`, for at most `limit`. A thread that wanted the GIL
/// once the interpreter was exiting would end the process.
void wait_for_tasks(Seconds limit);

}  // namespace symmem::engine

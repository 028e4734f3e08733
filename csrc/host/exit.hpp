// The status with which this process exits, which Python's own exit handlers cannot see.
#pragma once

#include <functional>

namespace symmem::host {

/// Has `action` called as the process exits, with whether its status is 0. That is after the
/// interpreter has gone. It is not called if a signal ends the process, nor in a forked child.
void at_exit(std::function<void(bool succeeded)> action);

/// Calls the registered actions now, for a process that will end by `_exit`, which skips them.
void report_exit(int status) noexcept;

}  // namespace symmem::host

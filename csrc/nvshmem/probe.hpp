// Finds out whether NVSHMEM has really started.
#pragma once

#include "nvshmem/abi.hpp"

namespace symmem::nvshmem {

/// Release 3.4.5 calls itself initialized before it sets up its proxy and its teams, and swallows
/// their errors. Nothing shows that but a crash at the first use of a team. So a short-lived child
/// that shares this process's memory asks in its place. True if no such child can be made.
[[nodiscard]] bool has_its_teams(const NvshmemCalls& calls);

}  // namespace symmem::nvshmem

// Valued signals, waits and atomics on the words of a host allocation.
#pragma once

#include "core/heap.hpp"
#include "signals/word.hpp"

namespace symmem::signals {

/// Updates the counterpart of an aligned word of `size` bytes, and returns what it held. The place
/// has a rendezvous, and `peer` is a rank of its group.
std::uint64_t update_on_host(const SymmetricAddress& word, std::size_t size, std::size_t peer,
                             const Update& update);

/// Waits until this rank's own flag meets the condition. A failure poisons no group.
void wait_on_host(const SymmetricAddress& flag, const Condition& condition, Caller& caller);

/// Why a wait on the allocation should end now, such as "rank 2 exited or was killed"; or nothing.
/// Nobody knows which sharer a flag is waiting for, and one that has done its part may well exit.
/// So it ends if a sharer's program failed, or was killed while it had the tensor, or if no sharer
/// is left. Poll once more before acting on the answer.
std::string lost_sharers(const Lease& lease);

}  // namespace symmem::signals

// Collectives over CPU memory, for a group on one host. They are complete on return, give all ranks
// the same bits, and never touch a signal pad. Operands' sizes have been checked against each
// other, and an input overlaps an output only as this rank's own piece of it, or the reverse.
#pragma once

#include "collectives/context.hpp"
#include "collectives/reduce.hpp"

namespace symmem::collectives {

/// Who is calling, with whom, and what the ranks must agree on.
struct Invocation {
  Group& group;
  const Signature& signature;
  Caller& caller;
};

// reductions.cpp

/// With a `root` in the call, only the root's tensor is written.
void all_reduce(const Invocation& invocation, const Operand& tensor, Reducer reducer);
void reduce_scatter(const Invocation& invocation, const Operand& out, const Operand& tensor,
                    Reducer reducer);

// movements.cpp

void broadcast(const Invocation& invocation, const Operand& tensor, std::size_t root);
void all_gather(const Invocation& invocation, const Operand& out, const Operand& tensor);
void all_to_all(const Invocation& invocation, const Operand& out, const Operand& tensor);

/// Sends each rank a piece of its own size, and receives one from each. Always staged.
void alltoallv(const Invocation& invocation, std::span<const Operand> receives,
               std::span<const Operand> sends);

}  // namespace symmem::collectives

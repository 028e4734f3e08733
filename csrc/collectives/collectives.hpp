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

/// With a `root` in the signature, only the root's tensor is written.
void all_reduce(const Invocation& invocation, const Operand& tensor, Reducer reducer);
void reduce_scatter(const Invocation& invocation, const Operand& out, const Pieces& inputs,
                    Reducer reducer);

/// Reduces local buffers into `out`, which may be strided. The pointers in `inputs` may be moved.
void reduce_into(const Operand& out, std::span<const std::byte*> inputs, Reducer reducer);

// movements.cpp

void broadcast(const Invocation& invocation, const Operand& tensor, std::size_t root);
void all_gather(const Invocation& invocation, const Pieces& outputs, const Operand& tensor);

/// The pieces all have one size, and those of each side are the parts of one operand.
void all_to_all(const Invocation& invocation, const Pieces& outputs, const Pieces& inputs);

/// The pieces have any sizes, which this compares itself. It never takes the direct way.
void alltoallv(const Invocation& invocation, const Pieces& outputs, const Pieces& inputs);

/// This form runs as the next rounds of a call that has begun.
void alltoallv(CollectiveContext& context, const Pieces& outputs, const Pieces& inputs,
               Algorithm timed_as = Algorithm::all_to_all);

struct Mismatch {
  std::size_t sender;
  std::size_t sent;
  std::size_t receiver;
  std::size_t expected;
};

/// Throws on every rank, each of which must have found the same mismatch.
[[noreturn]] void sizes_differ(Collective& collective, const Mismatch& mismatch,
                               const Pieces& outputs, const Pieces& inputs);

// rows.cpp

/// A plain operand, as rows of equal size.
struct RowsOf {
  Operand operand;
  std::int64_t rows = 0;
};

/// Only senders know the sizes: `splits` has the rows for each rank, and `received` gets those from
/// each. The signature's `nbytes` is a row's.
void all_to_all_v(const Invocation& invocation, const RowsOf& out, const RowsOf& input,
                  const std::int64_t* splits, std::int64_t* received);

}  // namespace symmem::collectives

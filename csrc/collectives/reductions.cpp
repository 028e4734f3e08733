// Every element is reduced in rank order, whichever rank does it, so all paths give the same bits.
#include <algorithm>

#include "collectives/collectives.hpp"

namespace symmem::collectives {
namespace {

/// Up to this size, it is quicker for every rank to reduce the whole chunk than to split the work
/// and pay for a second round.
constexpr std::size_t kOneShotBytes = std::size_t{16} << 10U;

/// What all ranks staged, from offset `at`. If `own` is plain, this rank's part is read from there.
Addresses<const std::byte> staged_inputs(const CollectiveContext& context, std::size_t at,
                                         const Operand& own) {
  Addresses<const std::byte> inputs;
  for (std::size_t rank = 0; rank < context.size(); ++rank)
    inputs[rank] = context.staged(rank) + at;
  if (own.plain()) inputs[context.rank()] = own.data;
  return inputs;
}

Readers readers_of(const Operand& own) { return own.plain() ? Readers::peers : Readers::all; }

/// Each rank reduces its share of all operands, and writes the result into all, or into the root's.
void reduce_directly(CollectiveContext& context, Addresses<std::byte>& operands, std::size_t nbytes,
                     Reducer reducer, std::optional<int> root) {
  const Share share(nbytes, context.rank(), context.size());
  const std::span all(operands.data(), context.size());
  for (std::byte*& operand : all) operand += share.at;
  reducer(root ? all.subspan(static_cast<std::size_t>(*root), 1) : all, all, share.size);
  context.end_direct();
}

/// Each rank that wants the result reduces the whole chunk.
void reduce_in_one_round(CollectiveContext& context, const Operand& slice, Reducer reducer,
                         bool wanted) {
  context.stage(slice.nbytes, readers_of(slice),
                [&](std::byte* chunk) { slice.read(chunk, context.way().to_peer); });
  if (!wanted) return;
  auto inputs = staged_inputs(context, 0, slice);
  reduce_into(slice, {inputs.data(), context.size()}, reducer);
}

/// Each rank reduces its share of the chunk, and then all collect the shares.
void reduce_in_two_rounds(CollectiveContext& context, const Operand& slice, Reducer reducer) {
  const Share share(slice.nbytes, context.rank(), context.size());
  const Operand own = slice.slice(share.at, share.size);
  const std::size_t after = share.at + share.size;
  const Stores stores = context.way().to_peer;
  context.stage(slice.nbytes, readers_of(slice), [&](std::byte* chunk) {
    if (!slice.plain()) return slice.read(chunk);
    slice.slice(0, share.at).read(chunk, stores);
    slice.slice(after, slice.nbytes).read(chunk + after, stores);
  });
  auto staged = staged_inputs(context, share.at, own);
  const std::span inputs(staged.data(), context.size());
  context.stage(after, Readers::peers, [&](std::byte* chunk) {
    // Between two ranks, the result can go over the peer's input while each line is at hand.
    if (own.plain() && chunk + share.at == inputs[context.rank() == 0 ? 1 : 0])
      return reducer(std::array{chunk + share.at, own.data}, inputs, share.size);
    reduce_into(own, inputs, reducer);
    own.read(chunk + share.at, stores);
  });
  for (std::size_t rank = 0; rank < context.size(); ++rank) {
    if (rank == context.rank()) continue;
    const Share theirs(slice.nbytes, rank, context.size());
    slice.slice(theirs.at, theirs.size).write(context.staged(rank) + theirs.at);
  }
}

}  // namespace

void reduce_into(const Operand& out, std::span<const std::byte*> inputs, Reducer reducer) {
  if (out.plain()) return reducer({&out.data, 1}, inputs, out.nbytes);
  std::array<std::byte, kBounceBytes> bounce;  // NOLINT(*-member-init)
  for (std::size_t at = 0; at < out.nbytes; at += kBounceBytes) {
    const Operand slice = out.slice(at, kBounceBytes);
    reducer(std::array{bounce.data()}, inputs, slice.nbytes);
    slice.write(bounce.data());
    for (const std::byte*& input : inputs) input += slice.nbytes;
  }
}

void all_reduce(const Invocation& invocation, const Operand& tensor, Reducer reducer) {
  if (invocation.group.size() == 1) return;
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  const std::optional<int> root = invocation.signature.root;
  if (Addresses<std::byte> operands; context.begin_direct(tensor, Exposed::input, operands)) {
    reduce_directly(context, operands, tensor.nbytes, reducer, root);
    return;
  }
  context.choose(root ? Algorithm::reduce : Algorithm::all_reduce, tensor.nbytes);
  std::size_t at = 0;
  do {
    const Operand slice = tensor.slice(at, context.chunk_bytes());
    if (root || slice.nbytes <= kOneShotBytes) {
      reduce_in_one_round(context, slice, reducer, !root || *root == invocation.group.rank());
    } else {
      reduce_in_two_rounds(context, slice, reducer);
    }
    at += slice.nbytes;
  } while (at < tensor.nbytes);
}

void reduce_scatter(const Invocation& invocation, const Operand& out, const Pieces& inputs,
                    Reducer reducer) {
  if (invocation.group.size() == 1) return out.copy_from(inputs[0]);
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  const std::size_t self = context.rank();
  const std::size_t ranks = context.size();
  if (Addresses<std::byte> operands;
      context.begin_direct(inputs.whole(), Exposed::input, operands)) {
    Addresses<const std::byte> own;
    for (std::size_t rank = 0; rank < ranks; ++rank)
      own[rank] = operands[rank] + (self * out.nbytes);
    reduce_into(out, {own.data(), ranks}, reducer);
    context.end_direct();
    return;
  }
  const std::size_t longest = inputs.longest();
  context.choose(Algorithm::reduce_scatter, longest * ranks);
  const std::size_t part = std::min(round_up(longest, 64), context.chunk_bytes() / ranks / 64 * 64);
  std::size_t at = 0;
  do {
    context.stage(part * ranks, readers_of(inputs[self]), [&](std::byte* chunk) {
      for (std::size_t rank = 0; rank < ranks; ++rank) {
        const Operand slice = inputs[rank].slice(at, part);
        if (rank != self || !slice.plain())
          slice.read(chunk + (rank * part), context.way().to_peer);
      }
    });
    auto staged = staged_inputs(context, self * part, inputs[self].slice(at, part));
    reduce_into(out.slice(at, part), {staged.data(), ranks}, reducer);
    at += part;
  } while (at < longest);
}

}  // namespace symmem::collectives

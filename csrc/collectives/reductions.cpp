// Every element is reduced in rank order, whichever rank does it, so all paths give the same bits.
#include <algorithm>

#include "collectives/collectives.hpp"

namespace symmem::collectives {
namespace {

/// Up to this size, it is quicker for every rank to reduce the whole chunk than to split the work
/// and pay for a second round.
constexpr std::size_t kOneShotBytes = std::size_t{16} << 10U;

/// What all ranks staged, from offset `at`; but this rank's own part is read where it lies.
Addresses<const std::byte> staged_inputs(const CollectiveContext& context, std::size_t at,
                                         const std::byte* own) {
  Addresses<const std::byte> inputs;
  for (std::size_t rank = 0; rank < context.size(); ++rank)
    inputs[rank] = context.staged(rank) + at;
  inputs[context.rank()] = own;
  return inputs;
}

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
void reduce_in_one_round(CollectiveContext& context, std::byte* data, std::size_t nbytes,
                         Reducer reducer, bool wanted) {
  context.stage(nbytes, [&](std::byte* chunk) { copy_bytes(chunk, data, nbytes); });
  if (wanted) reducer({&data, 1}, {staged_inputs(context, 0, data).data(), context.size()}, nbytes);
}

/// Each rank reduces its share of the chunk, and then all collect the shares.
void reduce_in_two_rounds(CollectiveContext& context, std::byte* data, std::size_t nbytes,
                          Reducer reducer) {
  const Share own(nbytes, context.rank(), context.size());
  context.stage(nbytes, [&](std::byte* chunk) {
    const std::size_t after = own.at + own.size;
    copy_bytes(chunk, data, own.at);
    copy_bytes(chunk + after, data + after, nbytes - after);
  });
  const auto inputs = staged_inputs(context, own.at, data + own.at);
  context.stage(own.size, [&](std::byte* chunk) {
    reducer(std::array{data + own.at, chunk}, {inputs.data(), context.size()}, own.size);
  });
  for (std::size_t rank = 0; rank < context.size(); ++rank) {
    const Share theirs(nbytes, rank, context.size());
    if (rank != context.rank()) copy_bytes(data + theirs.at, context.staged(rank), theirs.size);
  }
}

}  // namespace

void all_reduce(const Invocation& invocation, const Operand& tensor, Reducer reducer) {
  if (invocation.group.size() == 1) return;
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  const std::optional<int> root = invocation.signature.root;
  if (Addresses<std::byte> operands; context.begin_direct(tensor, Exposed::input, operands)) {
    reduce_directly(context, operands, tensor.nbytes, reducer, root);
    return;
  }
  std::size_t at = 0;
  do {
    const std::size_t nbytes = std::min(CollectiveContext::kChunkBytes, tensor.nbytes - at);
    if (root || context.size() == 2 || nbytes <= kOneShotBytes) {
      reduce_in_one_round(context, tensor.data + at, nbytes, reducer,
                          !root || *root == invocation.group.rank());
    } else {
      reduce_in_two_rounds(context, tensor.data + at, nbytes, reducer);
    }
    at += nbytes;
  } while (at < tensor.nbytes);
}

void reduce_scatter(const Invocation& invocation, const Operand& out, const Operand& tensor,
                    Reducer reducer) {
  if (invocation.group.size() == 1) {
    copy_bytes(out.data, tensor.data, out.nbytes);
    return;
  }
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  const std::size_t own = context.rank() * out.nbytes;
  if (Addresses<std::byte> operands; context.begin_direct(tensor, Exposed::input, operands)) {
    const std::span all(operands.data(), context.size());
    for (std::byte*& operand : all) operand += own;
    reducer({&out.data, 1}, all, out.nbytes);
    context.end_direct();
    return;
  }
  const std::size_t width =
      std::min(round_up(out.nbytes, 64), CollectiveContext::kChunkBytes / context.size() / 64 * 64);
  std::size_t at = 0;
  do {
    const std::size_t nbytes = std::min(width, out.nbytes - at);
    context.stage(width * context.size(), [&](std::byte* chunk) {
      for (std::size_t rank = 0; rank < context.size(); ++rank) {
        if (rank != context.rank())
          copy_bytes(chunk + (rank * width), tensor.data + (rank * out.nbytes) + at, nbytes);
      }
    });
    const auto inputs = staged_inputs(context, context.rank() * width, tensor.data + own + at);
    reducer(std::array{out.data + at}, {inputs.data(), context.size()}, nbytes);
    at += nbytes;
  } while (at < out.nbytes);
}

}  // namespace symmem::collectives

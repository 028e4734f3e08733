// The collectives that only copy.
#include <algorithm>

#include "collectives/collectives.hpp"

namespace symmem::collectives {
namespace {

constexpr std::size_t kChunk = CollectiveContext::kChunkBytes;

bool alone(const Invocation& invocation) { return invocation.group.size() == 1; }

/// A rank that sends each peer a piece of its own divides its chunk into one part for each. This is
/// the size of a part, if the rank's longest piece has `longest` bytes and the chunk `room`.
std::size_t part_size(std::size_t longest, std::size_t room, std::size_t ranks) {
  return std::min(round_up(longest, 64), room / (ranks - 1) / 64 * 64);
}

/// Which part of its chunk `sender` has for `receiver`.
std::size_t part_index(std::size_t sender, std::size_t receiver, std::size_t ranks) {
  return (receiver + ranks - sender - 1) % ranks;
}

void fill_parts(const CollectiveContext& context, std::byte* chunk, const Pieces& inputs,
                std::size_t at, std::size_t part) {
  for (std::size_t peer = 0; peer < context.size(); ++peer) {
    if (peer == context.rank()) continue;
    inputs[peer].slice(at, part).read(chunk +
                                      (part_index(context.rank(), peer, context.size()) * part));
  }
}

/// Tries the direct way, for ranks that swap pieces of equal size. Rank s's piece for rank r lies
/// at r * `stride` in its `input`.
bool swap_directly(CollectiveContext& context, const Pieces& outputs, const Operand& input,
                   std::size_t stride) {
  // Pull from the peers' inputs if those are symmetric, and otherwise push into their outputs.
  // Pulling is better: it leaves the result in the cache of the rank that will use it.
  const bool pull = input.lease != nullptr;
  Addresses<std::byte> peers;
  if (!context.begin_direct(pull ? input : outputs.whole(), pull ? Exposed::input : Exposed::output,
                            peers)) {
    return false;
  }
  const std::size_t self = context.rank();
  const std::size_t piece = outputs[self].nbytes;
  for (std::size_t step = 0; step < context.size(); ++step) {
    const std::size_t peer = (self + step) % context.size();
    if (pull) {
      outputs[peer].write(peers[peer] + (self * stride));
    } else {
      input.slice(peer * stride, piece).read(peers[peer] + (self * piece));
    }
  }
  context.end_direct();
  return true;
}

std::string sizes_text(const Pieces& pieces, std::size_t ranks) {
  std::string text;
  for (std::size_t rank = 0; rank < ranks; ++rank)
    text += cat(rank == 0 ? "[" : ", ", pieces[rank].nbytes);
  return text + "]";
}

}  // namespace

void sizes_differ(Collective& collective, const Mismatch& mismatch, const Pieces& outputs,
                  const Pieces& inputs) {
  const auto ranks = static_cast<std::size_t>(collective.group().size());
  collective.disagree(cat("rank ", mismatch.sender, " sends ", mismatch.sent, " bytes to rank ",
                          mismatch.receiver, ", which expects ", mismatch.expected),
                      cat("sending ", sizes_text(inputs, ranks), " and receiving ",
                          sizes_text(outputs, ranks), " bytes"));
}

void broadcast(const Invocation& invocation, const Operand& tensor, std::size_t root) {
  if (alone(invocation)) return;
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  if (Addresses<std::byte> peers; context.begin_direct(tensor, Exposed::input, peers)) {
    tensor.write(peers[root]);
    context.end_direct();
    return;
  }
  const bool sending = context.rank() == root;
  // The root fills a chunk while the others empty the previous one, so a mid-sized tensor is cut
  // into several to give that overlap.
  const std::size_t step = std::clamp(round_up(tensor.nbytes / 8, 64), kChunk / 8, kChunk);
  std::size_t at = 0;
  do {
    const Operand slice = tensor.slice(at, step);
    context.stage(sending ? slice.nbytes : 0, [&](std::byte* chunk) {
      if (sending) slice.read(chunk);
    });
    if (!sending) slice.write(context.staged(root));
    at += step;
  } while (at < tensor.nbytes);
}

void all_gather(const Invocation& invocation, const Pieces& outputs, const Operand& tensor) {
  if (alone(invocation)) return outputs[0].copy_from(tensor);
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  if (swap_directly(context, outputs, tensor, 0)) return;
  std::size_t at = 0;
  do {
    const Operand slice = tensor.slice(at, kChunk);
    context.stage(slice.nbytes, [&](std::byte* chunk) { slice.read(chunk); });
    // This rank's own piece goes first, while it is still in the cache.
    outputs[context.rank()].slice(at, kChunk).copy_from(slice);
    for (std::size_t peer = 0; peer < context.size(); ++peer) {
      if (peer != context.rank()) outputs[peer].slice(at, kChunk).write(context.staged(peer));
    }
    at += kChunk;
  } while (at < outputs.longest());
}

void all_to_all(const Invocation& invocation, const Pieces& outputs, const Pieces& inputs) {
  if (alone(invocation)) return outputs[0].copy_from(inputs[0]);
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  const std::size_t self = context.rank();
  const std::size_t ranks = context.size();
  const std::size_t piece = inputs.longest();
  if (swap_directly(context, outputs, inputs.whole(), piece)) return;
  const std::size_t part = part_size(piece, kChunk, ranks);
  std::size_t at = 0;
  do {
    context.stage(part * (ranks - 1),
                  [&](std::byte* chunk) { fill_parts(context, chunk, inputs, at, part); });
    for (std::size_t peer = 0; peer < ranks; ++peer) {
      if (peer == self) continue;
      outputs[peer].slice(at, part).write(context.staged(peer) +
                                          (part_index(peer, self, ranks) * part));
    }
    at += part;
  } while (at < piece);
  outputs[self].copy_from(inputs[self]);
}

// Each chunk opens with the sizes that its rank sends and expects, so they are compared in the
// round that carries the first data, and a small call takes one round.
void alltoallv(const Invocation& invocation, const Pieces& outputs, const Pieces& inputs) {
  if (alone(invocation)) {
    if (inputs[0].nbytes == outputs[0].nbytes) return outputs[0].copy_from(inputs[0]);
    Collective collective(invocation.group, invocation.signature, invocation.caller);
    sizes_differ(collective, {0, inputs[0].nbytes, 0, outputs[0].nbytes}, outputs, inputs);
  }
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  const std::size_t self = context.rank();
  const std::size_t ranks = context.size();
  // NOLINTNEXTLINE(*-member-init)
  std::array<std::uint64_t, std::size_t{2} * host::HolderTable::kSlots> sizes;
  std::size_t longest = 0;
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    sizes[2 * peer] = inputs[peer].nbytes;
    sizes[(2 * peer) + 1] = outputs[peer].nbytes;
    if (peer != self) longest = std::max<std::size_t>(longest, sizes[2 * peer]);
  }
  const Bytes header = std::as_bytes(std::span(sizes).first(2 * ranks));
  const std::size_t data_at = round_up(header.size(), 64);
  const auto size_from = [&](std::size_t rank, std::size_t index) {
    return peek<std::uint64_t>(
        Bytes(context.staged(rank), header.size()).subspan(index * sizeof(std::uint64_t)));
  };

  std::array<std::size_t, host::HolderTable::kSlots> parts;  // NOLINT(*-member-init): each rank's.
  parts[self] = part_size(longest, kChunk - data_at, ranks);
  std::size_t rounds = 1;
  for (std::size_t round = 0; round < rounds; ++round) {
    context.stage(data_at + (parts[self] * (ranks - 1)), [&](std::byte* chunk) {
      if (round == 0) std::ranges::copy(header, chunk);
      fill_parts(context, chunk + data_at, inputs, round * parts[self], parts[self]);
    });
    for (std::size_t sender = 0; round == 0 && sender < ranks; ++sender) {
      std::size_t most = 0;
      for (std::size_t receiver = 0; receiver < ranks; ++receiver) {
        const std::size_t sent = size_from(sender, 2 * receiver);
        if (const std::size_t expected = size_from(receiver, (2 * sender) + 1); sent != expected) {
          sizes_differ(context.collective(), {sender, sent, receiver, expected}, outputs, inputs);
        }
        if (sender != receiver) most = std::max(most, sent);
      }
      parts[sender] = part_size(most, kChunk - data_at, ranks);
      if (most != 0) rounds = std::max(rounds, (most + parts[sender] - 1) / parts[sender]);
    }
    for (std::size_t peer = 0; peer < ranks; ++peer) {
      if (peer == self) continue;
      const std::byte* part =
          context.staged(peer) + data_at + (part_index(peer, self, ranks) * parts[peer]);
      outputs[peer].slice(round * parts[peer], parts[peer]).write(part);
    }
  }
  outputs[self].copy_from(inputs[self]);
}

}  // namespace symmem::collectives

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
  const std::size_t step = std::clamp(round_up(tensor.nbytes / 16, 64), kChunk / 16, kChunk);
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
  // With more ranks, staging copies each piece in once for all of them.
  if (context.size() == 2 && context.would_pull(outputs.longest()) &&
      context.pull(outputs, Pieces(std::array{tensor, tensor}))) {
    return outputs[context.rank()].copy_from(tensor);
  }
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

namespace {

/// What every rank sends and expects, as it stood at the front of their first chunks.
class Sizes {
 public:
  // NOLINTNEXTLINE(*-member-init): only the first `ranks` are used.
  Sizes(const Pieces& outputs, const Pieces& inputs, std::size_t ranks) : ranks_(ranks) {
    for (std::size_t peer = 0; peer < ranks; ++peer) {
      own_[2 * peer] = inputs[peer].nbytes;
      own_[(2 * peer) + 1] = outputs[peer].nbytes;
    }
  }

  [[nodiscard]] Bytes own() const noexcept {
    return std::as_bytes(std::span(own_).first(2 * ranks_));
  }

  /// Reads all ranks' sizes from the last round. If they agree, fills in `longest`.
  std::optional<Mismatch> compare(const CollectiveContext& context) {
    const auto size_from = [&](std::size_t rank, std::size_t index) {
      return peek<std::uint64_t>(
          Bytes(context.staged(rank), own().size()).subspan(index * sizeof(std::uint64_t)));
    };
    for (std::size_t sender = 0; sender < ranks_; ++sender) {
      longest[sender] = 0;
      for (std::size_t receiver = 0; receiver < ranks_; ++receiver) {
        const std::size_t sent = size_from(sender, 2 * receiver);
        const std::size_t expected = size_from(receiver, (2 * sender) + 1);
        if (sent != expected) return Mismatch{sender, sent, receiver, expected};
        if (sender != receiver) longest[sender] = std::max(longest[sender], sent);
      }
    }
    return std::nullopt;
  }

  /// For each rank, the longest piece that it sends to another.
  std::array<std::size_t, host::HolderTable::kSlots> longest;

 private:
  std::size_t ranks_;
  std::array<std::uint64_t, std::size_t{2} * host::HolderTable::kSlots> own_;
};

}  // namespace

// The first chunk opens with the sizes that its rank sends and expects, so they are compared in the
// round that carries the first data, and a small call takes one round. A rank whose pieces may be
// pulled sends no data in that round.
void alltoallv(const Invocation& invocation, const Pieces& outputs, const Pieces& inputs) {
  if (alone(invocation)) {
    if (inputs[0].nbytes == outputs[0].nbytes) return outputs[0].copy_from(inputs[0]);
    Collective collective(invocation.group, invocation.signature, invocation.caller);
    sizes_differ(collective, {0, inputs[0].nbytes, 0, outputs[0].nbytes}, outputs, inputs);
  }
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  alltoallv(context, outputs, inputs);
}

void alltoallv(CollectiveContext& context, const Pieces& outputs, const Pieces& inputs) {
  const std::size_t self = context.rank();
  const std::size_t ranks = context.size();
  Sizes sizes(outputs, inputs, ranks);
  const std::size_t data_at = round_up(sizes.own().size(), 64);
  const auto part_of = [&](std::size_t rank) {
    return part_size(sizes.longest[rank], kChunk - data_at, ranks);
  };
  sizes.longest[self] = 0;
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    if (peer != self) sizes.longest[self] = std::max(sizes.longest[self], inputs[peer].nbytes);
  }

  // For each rank: how much of each of its pieces has been staged.
  std::array<std::size_t, host::HolderTable::kSlots> done;  // NOLINT(*-member-init)
  std::fill_n(done.begin(), ranks, 0);
  for (bool first = true, more = true; more; first = false) {
    const auto step_of = [&](std::size_t rank) {
      return first && context.would_pull(sizes.longest[rank]) ? 0 : part_of(rank);
    };
    const std::size_t own = step_of(self);
    context.stage(data_at + (own * (ranks - 1)), [&](std::byte* chunk) {
      if (first) std::ranges::copy(sizes.own(), chunk);
      fill_parts(context, chunk + data_at, inputs, done[self], own);
    });
    if (const std::optional<Mismatch> mismatch = first ? sizes.compare(context) : std::nullopt)
      sizes_differ(context.collective(), *mismatch, outputs, inputs);
    more = false;
    for (std::size_t peer = 0; peer < ranks; ++peer) {
      const std::size_t step = step_of(peer);
      if (peer != self) {
        outputs[peer]
            .slice(done[peer], step)
            .write(context.staged(peer) + data_at + (part_index(peer, self, ranks) * step));
      }
      more = (done[peer] += step) < sizes.longest[peer] || more;
    }
    if (first && context.would_pull(std::ranges::min(std::span(sizes.longest).first(ranks))) &&
        context.pull(outputs, inputs)) {
      break;
    }
  }
  outputs[self].copy_from(inputs[self]);
}

}  // namespace symmem::collectives

// The collectives that only copy.
#include <algorithm>

#include "collectives/collectives.hpp"

namespace symmem::collectives {
namespace {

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
    inputs[peer].slice(at, part).read(
        chunk + (part_index(context.rank(), peer, context.size()) * part), context.way().to_peer);
  }
}

/// Tries the direct way, for ranks that swap pieces of equal size. Rank s's piece for rank r lies
/// at r * `stride` in its `input`.
bool swap_directly(CollectiveContext& context, const Pieces& outputs, const Operand& input,
                   std::size_t stride) {
  // Read the peers' inputs if those are symmetric, and otherwise write their outputs.
  // Reading is better: it leaves the result in the cache of the rank that will use it.
  const bool reading = input.lease != nullptr;
  Addresses<std::byte> peers;
  if (!context.begin_direct(reading ? input : outputs.whole(),
                            reading ? Exposed::input : Exposed::output, peers)) {
    return false;
  }
  const std::size_t self = context.rank();
  const std::size_t piece = outputs[self].nbytes;
  const Stores stores = host::stores_for_result(piece * context.size());
  for (std::size_t step = 0; step < context.size(); ++step) {
    const std::size_t peer = (self + step) % context.size();
    if (reading) {
      outputs[peer].write(peers[peer] + (self * stride), stores);
    } else {
      input.slice(peer * stride, piece).read(peers[peer] + (self * piece), stores);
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
  context.choose(Algorithm::broadcast, tensor.nbytes);
  const host::Way way = context.way();
  const bool sending = context.rank() == root;
  if (context.would_pull()) {
    std::vector<Operand> outputs(context.size());
    outputs[root] = tensor;
    const std::vector inputs(context.size(), sending ? tensor : Operand{});
    if (context.pull(Pieces(outputs), Pieces(inputs))) return;
  }
  // The root fills a chunk while the others empty the previous one.
  std::size_t at = 0;
  do {
    const Operand slice = tensor.slice(at, context.chunk_bytes());
    context.stage(sending ? slice.nbytes : 0, Readers::all, [&](std::byte* chunk) {
      if (sending) slice.read(chunk, way.to_peer);
    });
    if (!sending) slice.write(context.staged(root), way.to_result);
    at += slice.nbytes;
  } while (at < tensor.nbytes);
}

void all_gather(const Invocation& invocation, const Pieces& outputs, const Operand& tensor) {
  if (alone(invocation)) return outputs[0].copy_from(tensor);
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  if (swap_directly(context, outputs, tensor, 0)) return;
  context.choose(Algorithm::all_gather, outputs.longest() * context.size());
  const host::Way way = context.way();
  if (context.would_pull() && context.pull(outputs, Pieces(std::vector(context.size(), tensor))))
    return outputs[context.rank()].copy_from(tensor, way.to_result);
  const std::size_t step = context.chunk_bytes();
  std::size_t at = 0;
  do {
    const Operand slice = tensor.slice(at, step);
    context.stage(slice.nbytes, Readers::peers,
                  [&](std::byte* chunk) { slice.read(chunk, way.to_peer); });
    // This rank's own piece goes first, while it is still in the cache.
    outputs[context.rank()].slice(at, step).copy_from(slice, way.to_result);
    for (std::size_t peer = 0; peer < context.size(); ++peer) {
      if (peer != context.rank())
        outputs[peer].slice(at, step).write(context.staged(peer), way.to_result);
    }
    at += step;
  } while (at < outputs.longest());
}

void all_to_all(const Invocation& invocation, const Pieces& outputs, const Pieces& inputs) {
  if (alone(invocation)) return outputs[0].copy_from(inputs[0]);
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  if (!swap_directly(context, outputs, inputs.whole(), inputs.longest()))
    alltoallv(context, outputs, inputs);
}

namespace {

/// What every rank sends and expects, and the size of the parts in its first chunk. They stand at
/// the front of that chunk.
class Sizes {
 public:
  // NOLINTNEXTLINE(*-member-init): only the first `ranks` are used.
  Sizes(const Pieces& outputs, const Pieces& inputs, std::size_t ranks) : ranks_(ranks) {
    for (std::size_t peer = 0; peer < ranks; ++peer) {
      own_[2 * peer] = inputs[peer].nbytes;
      own_[(2 * peer) + 1] = outputs[peer].nbytes;
    }
  }

  [[nodiscard]] std::size_t nbytes() const noexcept { return ((2 * ranks_) + 1) * sizeof own_[0]; }

  void write(std::byte* chunk, std::size_t first_part) noexcept {
    own_[2 * ranks_] = first_part;
    std::memcpy(chunk, own_.data(), nbytes());
  }

  [[nodiscard]] std::size_t first_part(const CollectiveContext& context, std::size_t rank) const {
    return word_from(context, rank, 2 * ranks_);
  }

  /// Reads all ranks' sizes from the last round. If they agree, fills in `longest`.
  std::optional<Mismatch> compare(const CollectiveContext& context) {
    for (std::size_t sender = 0; sender < ranks_; ++sender) {
      longest[sender] = 0;
      for (std::size_t receiver = 0; receiver < ranks_; ++receiver) {
        const std::size_t sent = word_from(context, sender, 2 * receiver);
        const std::size_t expected = word_from(context, receiver, (2 * sender) + 1);
        if (sent != expected) return Mismatch{sender, sent, receiver, expected};
        if (sender != receiver) longest[sender] = std::max(longest[sender], sent);
      }
    }
    return std::nullopt;
  }

  /// For each rank, the longest piece that it sends to another.
  std::array<std::size_t, host::HolderTable::kSlots> longest;

 private:
  [[nodiscard]] std::size_t word_from(const CollectiveContext& context, std::size_t rank,
                                      std::size_t index) const {
    if (rank == context.rank()) return own_[index];
    return peek<std::uint64_t>(
        Bytes(context.staged(rank), nbytes()).subspan(index * sizeof own_[0]));
  }

  std::size_t ranks_;
  std::array<std::uint64_t, (std::size_t{2} * host::HolderTable::kSlots) + 1> own_;
};

}  // namespace

// The first chunk opens with the sizes that its rank sends and expects, so they are compared in the
// round that carries the first data, and a small call takes one round. For that round, each rank
// chooses a way by its own pieces, and sends no data if it expects them to be pulled. Afterwards
// all choose by the longest piece of any rank.
void alltoallv(const Invocation& invocation, const Pieces& outputs, const Pieces& inputs) {
  if (alone(invocation)) {
    if (inputs[0].nbytes == outputs[0].nbytes) return outputs[0].copy_from(inputs[0]);
    Collective collective(invocation.group, invocation.signature, invocation.caller);
    sizes_differ(collective, {0, inputs[0].nbytes, 0, outputs[0].nbytes}, outputs, inputs);
  }
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  alltoallv(context, outputs, inputs,
            invocation.signature.root ? Algorithm::gather_or_scatter : Algorithm::all_to_all);
}

void alltoallv(CollectiveContext& context, const Pieces& outputs, const Pieces& inputs,
               Algorithm timed_as) {
  const std::size_t self = context.rank();
  const std::size_t ranks = context.size();
  Sizes sizes(outputs, inputs, ranks);
  const std::size_t data_at = round_up(sizes.nbytes(), 64);
  const auto part_of = [&](std::size_t rank) {
    return part_size(sizes.longest[rank], context.chunk_bytes(), ranks);
  };
  sizes.longest[self] = 0;
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    if (peer != self) sizes.longest[self] = std::max(sizes.longest[self], inputs[peer].nbytes);
  }

  // For each rank: how much of each of its pieces has been staged.
  std::array<std::size_t, host::HolderTable::kSlots> done;  // NOLINT(*-member-init)
  std::fill_n(done.begin(), ranks, 0);
  // Empties the last round's chunks, and says whether any rank has more to send.
  const auto receive = [&](std::size_t parts_at, const auto& part_from) {
    bool more = false;
    for (std::size_t peer = 0; peer < ranks; ++peer) {
      const std::size_t part = part_from(peer);
      if (peer != self) {
        outputs[peer]
            .slice(done[peer], part)
            .write(context.staged(peer) + parts_at + (part_index(peer, self, ranks) * part),
                   context.way().to_result);
      }
      more = (done[peer] += part) < sizes.longest[peer] || more;
    }
    return more;
  };

  context.choose(timed_as, sizes.longest[self] * ranks);
  const std::size_t first_part =
      context.would_pull() ? 0
                           : part_size(sizes.longest[self], context.chunk_bytes() - data_at, ranks);
  context.stage(data_at + (first_part * (ranks - 1)), Readers::peers, [&](std::byte* chunk) {
    sizes.write(chunk, first_part);
    fill_parts(context, chunk + data_at, inputs, 0, first_part);
  });
  if (const std::optional<Mismatch> mismatch = sizes.compare(context))
    sizes_differ(context.collective(), *mismatch, outputs, inputs);
  context.choose(timed_as, std::ranges::max(std::span(sizes.longest).first(ranks)) * ranks);
  bool more = receive(data_at, [&](std::size_t rank) { return sizes.first_part(context, rank); });
  if (more && context.would_pull()) more = !context.pull(outputs, inputs);
  for (const std::size_t part = part_of(self); more; more = receive(0, part_of)) {
    context.stage(part * (ranks - 1), Readers::peers,
                  [&](std::byte* chunk) { fill_parts(context, chunk, inputs, done[self], part); });
  }
  outputs[self].copy_from(inputs[self], context.way().to_result);
}

}  // namespace symmem::collectives

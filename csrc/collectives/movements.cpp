// The collectives that only copy.
#include <algorithm>

#include "collectives/collectives.hpp"

namespace symmem::collectives {
namespace {

/// By rank: what this rank sends to it, or receives from it. Empty where there is nothing.
using Pieces = std::array<std::span<std::byte>, host::HolderTable::kSlots>;

/// The part of `piece` that a round moves.
std::span<std::byte> part(std::span<std::byte> piece, std::size_t at, std::size_t width) {
  at = std::min(at, piece.size());
  return piece.subspan(at, std::min(width, piece.size() - at));
}

/// Moves pieces of at most `longest` bytes. With `alike`, a rank sends the same piece to all, and
/// stages it once. Otherwise each chunk is split into one part for each other rank.
void stream(CollectiveContext& context, const Pieces& receives, const Pieces& sends,
            std::size_t longest, bool alike) {
  const std::size_t self = context.rank();
  const std::size_t parts = alike ? 1 : context.size() - 1;
  const std::size_t width =
      std::min(round_up(longest, 64), CollectiveContext::kChunkBytes / parts / 64 * 64);
  std::size_t at = 0;
  do {
    context.stage(width * parts, [&](std::byte* chunk) {
      for (std::size_t index = 0; index < parts; ++index) {
        const auto from = part(sends[(self + 1 + index) % context.size()], at, width);
        copy_bytes(chunk + (index * width), from.data(), from.size());
      }
    });
    for (std::size_t index = 0; index + 1 < context.size(); ++index) {
      // This rank is the sender's index-th successor.
      const std::size_t sender = (self + context.size() - 1 - index) % context.size();
      const auto to = part(receives[sender], at, width);
      copy_bytes(to.data(), context.staged(sender) + (alike ? 0 : index * width), to.size());
    }
    at += width;
  } while (at < longest);
  copy_bytes(receives[self].data(), sends[self].data(), receives[self].size());
}

/// Rank s's piece for rank r lies at r * `stride` in its `tensor`, and lands as piece s of r's
/// `out`.
void swap_pieces(const Invocation& invocation, const Operand& out, const Operand& tensor,
                 bool alike) {
  const auto ranks = static_cast<std::size_t>(invocation.group.size());
  if (ranks == 1) {
    copy_bytes(out.data, tensor.data, out.nbytes);
    return;
  }
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  const std::size_t self = context.rank();
  const std::size_t piece = out.nbytes / ranks;
  const std::size_t stride = alike ? 0 : piece;
  // Pull from the peers' inputs if those are symmetric, and otherwise push into their outputs.
  // Pulling is better: it leaves the result in the cache of the rank that will use it.
  const bool pull = static_cast<bool>(tensor.lease);
  if (Addresses<std::byte> peers;
      context.begin_direct(pull ? tensor : out, pull ? Exposed::input : Exposed::output, peers)) {
    for (std::size_t step = 0; step < ranks; ++step) {
      const std::size_t peer = (self + step) % ranks;
      if (pull) {
        copy_bytes(out.data + (peer * piece), peers[peer] + (self * stride), piece);
      } else {
        copy_bytes(peers[peer] + (self * piece), tensor.data + (peer * stride), piece);
      }
    }
    context.end_direct();
    return;
  }
  Pieces receives;
  Pieces sends;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    receives[rank] = {out.data + (rank * piece), piece};
    sends[rank] = {tensor.data + (rank * stride), piece};
  }
  stream(context, receives, sends, piece, alike);
}

std::string sizes_text(std::span<const Operand> operands) {
  std::string text;
  for (const Operand& operand : operands) text += cat(text.empty() ? "[" : ", ", operand.nbytes);
  return text + "]";
}

}  // namespace

void broadcast(const Invocation& invocation, const Operand& tensor, std::size_t root) {
  if (invocation.group.size() == 1) return;
  CollectiveContext context(invocation.group, invocation.signature, invocation.caller);
  if (Addresses<std::byte> peers; context.begin_direct(tensor, Exposed::input, peers)) {
    copy_bytes(tensor.data, peers[root], tensor.nbytes);
    context.end_direct();
    return;
  }
  Pieces receives;
  Pieces sends;
  (context.rank() == root ? sends[(root + 1) % context.size()] : receives[root]) = {tensor.data,
                                                                                    tensor.nbytes};
  stream(context, receives, sends, tensor.nbytes, /*alike=*/true);
}

void all_gather(const Invocation& invocation, const Operand& out, const Operand& tensor) {
  swap_pieces(invocation, out, tensor, /*alike=*/true);
}

void all_to_all(const Invocation& invocation, const Operand& out, const Operand& tensor) {
  swap_pieces(invocation, out, tensor, /*alike=*/false);
}

void alltoallv(const Invocation& invocation, std::span<const Operand> receives,
               std::span<const Operand> sends) {
  const std::size_t ranks = sends.size();
  std::optional<CollectiveContext> context;
  std::optional<Collective> alone;
  Collective& collective =
      ranks == 1
          ? alone.emplace(invocation.group, invocation.signature, invocation.caller)
          : context.emplace(invocation.group, invocation.signature, invocation.caller).collective();

  std::vector<std::uint64_t> sizes;
  for (const auto& operands : {sends, receives}) {
    for (const Operand& operand : operands) sizes.push_back(operand.nbytes);
  }
  const Records records = collective.round(std::as_bytes(std::span(sizes)));
  const auto size_in = [&](std::size_t rank, std::size_t index) {
    return peek<std::uint64_t>(records[rank].subspan(index * sizeof(std::uint64_t)));
  };
  std::size_t longest = 0;
  for (std::size_t sender = 0; sender < ranks; ++sender) {
    for (std::size_t receiver = 0; receiver < ranks; ++receiver) {
      const std::size_t sent = size_in(sender, receiver);
      if (const std::size_t expected = size_in(receiver, ranks + sender); sent != expected) {
        collective.disagree(
            cat("rank ", sender, " sends ", sent, " bytes to rank ", receiver, ", which expects ",
                expected),
            cat("sending ", sizes_text(sends), " and receiving ", sizes_text(receives), " bytes"));
      }
      if (sender != receiver) longest = std::max(longest, sent);
    }
  }

  Pieces to;
  Pieces from;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    to[rank] = {receives[rank].data, receives[rank].nbytes};
    from[rank] = {sends[rank].data, sends[rank].nbytes};
  }
  if (context) {
    stream(*context, to, from, longest, /*alike=*/false);
  } else {
    copy_bytes(to[0].data(), from[0].data(), to[0].size());
  }
}

}  // namespace symmem::collectives

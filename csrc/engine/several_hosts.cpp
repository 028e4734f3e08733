#include "engine/several_hosts.hpp"

#include "engine/relay.hpp"

namespace symmem::engine {
namespace {

using net::Mesh;

/// A round gives every rank every record. Data travels in the round up to this total size.
constexpr std::size_t kInlineBytes = std::size_t{64} << 10U;

/// Reduces every rank's record, from `at`, into `out`.
void reduce_records(const Operand& out, Records records, std::size_t at, const Combiner& combiner) {
  std::vector<const std::byte*> inputs;
  for (const Bytes record : records) inputs.push_back(record.data() + at);
  collectives::reduce_into(out, inputs, combiner.reducer);
}

/// This rank's part in one collective among several hosts.
struct CrossHostCall {
  explicit CrossHostCall(const Invocation& invocation)
      : collective(invocation.group, invocation.signature, invocation.caller),
        network(network_of(collective)),
        rank(static_cast<std::size_t>(invocation.group.rank())),
        ranks(static_cast<std::size_t>(invocation.group.size())) {}

  /// A round whose record is the whole of `data`.
  Records gather(const Concatenated& data) {
    std::vector<std::byte> buffer(data.nbytes());
    return collective.round(data.read(0, data.nbytes(), buffer.data()));
  }

  /// Allocates, and then runs the round, so that a rank without the memory makes all raise.
  template <class Step>
  void with_relay(std::size_t nbytes, const Step& step) {
    Relay relay = collective.attempt([&] { return Relay(collective, nbytes); });
    collective.round();
    collective.or_poison([&] { step(relay); });
  }

  /// Reduces `input`, of which rank r gets the bytes from `start(r)` to `start(r + 1)` in `out`.
  template <class Start>
  void reduce_to_owners(const Concatenated& input, const Operand& out, const Start& start,
                        const Combiner& combiner);

  Collective collective;
  net::NetworkExchange& network;
  const std::size_t rank;
  const std::size_t ranks;
};

// The chain is emptied after each block, since a rank cannot take its part while it is feeding the
// chain. A block is long enough to make up for filling the chain again.
template <class Start>
void CrossHostCall::reduce_to_owners(const Concatenated& input, const Operand& out,
                                     const Start& start, const Combiner& combiner) {
  const std::size_t block =
      std::min(input.nbytes(), std::min<std::size_t>(network.hosts(), 32) << 21U);
  const PrivateCopy buffer = collective.attempt([&] { return PrivateCopy(block); });
  with_relay(block, [&](Relay& relay) {
    std::vector<Mesh::Send> sends;
    for (std::size_t at = 0; at < input.nbytes(); at += block) {
      const Operand result = buffer.operand().slice(0, input.nbytes() - at);
      const auto part_of = [&](std::size_t whose) {
        const std::size_t from = std::clamp(start(whose), at, at + result.nbytes) - at;
        const std::size_t to = std::clamp(start(whose + 1), at, at + result.nbytes) - at;
        return std::span(result.data + from, to - from);
      };
      relay.reduce(input, at, result, combiner.partial_reducer());
      std::span own = part_of(rank);
      const Operand place = out.slice(std::max(at, start(rank)) - start(rank), own.size());
      if (collective.group().rank() == relay.end_of_chain()) {
        sends.clear();
        for (std::size_t peer = 0; peer < ranks; ++peer) {
          if (peer != rank && !part_of(peer).empty())
            sends.push_back({static_cast<int>(peer), part_of(peer)});
        }
        network.transfer(sends, {}, collective.caller());
      } else if (!own.empty()) {
        if (place.plain()) own = {place.data, place.nbytes};
        network.transfer({}, std::array{Mesh::Receive{relay.end_of_chain(), own}},
                         collective.caller());
      }
      place.write(own.data());
    }
  });
}

}  // namespace

void SeveralHosts::all_reduce(const Invocation& invocation, const Operand& tensor,
                              const Combiner& combiner) {
  CrossHostCall call(invocation);
  const Concatenated input(tensor);
  const std::optional<int> root = invocation.signature.root;
  if (tensor.nbytes * call.ranks <= kInlineBytes) {
    const Records records = call.gather(input);
    if (!root || root == invocation.group.rank()) reduce_records(tensor, records, 0, combiner);
  } else if (root) {
    const auto start = [&](std::size_t rank) {
      return static_cast<int>(rank) <= *root ? 0 : tensor.nbytes;
    };
    call.reduce_to_owners(input, tensor, start, combiner);
  } else {
    call.with_relay(tensor.nbytes, [&](Relay& relay) {
      relay.reduce(input, 0, tensor, combiner.partial_reducer());
      relay.broadcast(tensor, relay.end_of_chain());
    });
  }
}

void SeveralHosts::reduce_scatter(const Invocation& invocation, const Operand& out,
                                  const Pieces& inputs, const Combiner& combiner) {
  CrossHostCall call(invocation);
  const Concatenated input(inputs, call.ranks);
  if (input.nbytes() * call.ranks <= kInlineBytes)
    return reduce_records(out, call.gather(input), input.start(call.rank), combiner);
  call.reduce_to_owners(input, out, [&](std::size_t rank) { return input.start(rank); }, combiner);
}

void SeveralHosts::broadcast(const Invocation& invocation, const Operand& tensor,
                             std::size_t root) {
  CrossHostCall call(invocation);
  if (tensor.nbytes * (call.network.hosts() - 1) > kInlineBytes) {
    return call.with_relay(tensor.nbytes,
                           [&](Relay& relay) { relay.broadcast(tensor, static_cast<int>(root)); });
  }
  const Records records = call.gather(Concatenated(call.rank == root ? tensor : Operand{}));
  if (call.rank != root) tensor.write(records[root].data());
}

// A round is an all-gather that crosses to each host once, so rounds are all that this needs.
void SeveralHosts::all_gather(const Invocation& invocation, const Pieces& outputs,
                              const Operand& tensor) {
  CrossHostCall call(invocation);
  // All records together should fit the leader's cell, unless that would make them tiny.
  const std::size_t fitting = collectives::CollectiveContext::kChunkBytes / call.ranks / 64 * 64;
  const std::size_t width = std::max<std::size_t>(fitting, 4096) - 64;
  const std::size_t longest = outputs.longest();
  const Concatenated input(tensor);
  const PrivateCopy packed =
      call.collective.attempt([&] { return PrivateCopy(tensor.plain() ? 0 : width); });
  std::size_t at = 0;
  do {
    const Records records =
        call.collective.round(input.read(at, tensor.slice(at, width).nbytes, packed.data()));
    for (std::size_t rank = 0; rank < call.ranks; ++rank)
      outputs[rank].slice(at, width).write(records[rank].data());
    at += width;
  } while (at < longest);
}

namespace {

/// Each piece's sender adds this to its record's checksum, and its receiver subtracts it. So the
/// checksums add up to 0 if all agree on the sizes, and a record does not grow with the ranks.
std::uint64_t checksum_of(std::size_t sender, std::size_t receiver, std::size_t nbytes) {
  return mix(mix(mix(mix(1, sender), receiver), nbytes), 0);
}

[[noreturn]] void explain_sizes(CrossHostCall& call, const Pieces& outputs, const Pieces& inputs) {
  std::vector<std::uint64_t> sizes;
  for (std::size_t peer = 0; peer < call.ranks; ++peer)
    sizes.insert(sizes.end(), {inputs[peer].nbytes, outputs[peer].nbytes});
  const Records records = call.collective.round(std::as_bytes(std::span(sizes)));
  const auto size_from = [&](std::size_t rank, std::size_t index) {
    return peek<std::uint64_t>(records[rank].subspan(index * sizeof(std::uint64_t)));
  };
  for (std::size_t pair = 0;; ++pair) {
    const std::size_t sender = pair / call.ranks;
    const std::size_t receiver = pair % call.ranks;
    const std::size_t sent = size_from(sender, 2 * receiver);
    if (const std::size_t expected = size_from(receiver, (2 * sender) + 1); sent != expected)
      collectives::sizes_differ(call.collective, {sender, sent, receiver, expected}, outputs,
                                inputs);
  }
}

/// Makes a record of each piece's offset and then the pieces, or an empty one if that is too large.
std::vector<std::byte> inlined(const Pieces& inputs, std::size_t ranks) {
  const Concatenated all(inputs, ranks);
  const std::size_t front = ranks * sizeof(std::uint32_t);
  std::vector<std::byte> record;
  if ((front + all.nbytes()) * ranks > kInlineBytes) return record;
  for (std::size_t peer = 0; peer < ranks; ++peer)
    append(record, bytes_of(static_cast<std::uint32_t>(front + all.start(peer))));
  record.resize(front + all.nbytes());
  for (std::size_t peer = 0; peer < ranks; ++peer)
    inputs[peer].read(record.data() + front + all.start(peer));
  return record;
}

/// The memory that travels for each piece: the piece itself if it is plain, and otherwise a buffer.
class PackedPieces {
 public:
  PackedPieces(const Pieces& pieces, std::size_t ranks) : pieces_(pieces), buffers_(ranks) {
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      if (!pieces[rank].plain()) buffers_[rank].emplace(pieces[rank].nbytes);
    }
  }

  [[nodiscard]] std::span<std::byte> operator[](std::size_t rank) const {
    const std::optional<PrivateCopy>& buffer = buffers_[rank];
    return {buffer ? buffer->data() : pieces_[rank].data, pieces_[rank].nbytes};
  }

 private:
  const Pieces& pieces_;
  std::vector<std::optional<PrivateCopy>> buffers_;
};

}  // namespace

// A rank with little to send puts it in the round. All else goes straight to its receiver.
void SeveralHosts::alltoallv(const Invocation& invocation, const Pieces& outputs,
                             const Pieces& inputs) {
  CrossHostCall call(invocation);
  const PackedPieces sent =
      call.collective.attempt([&] { return PackedPieces(inputs, call.ranks); });
  const PackedPieces received =
      call.collective.attempt([&] { return PackedPieces(outputs, call.ranks); });
  std::uint64_t checksum = 0;
  for (std::size_t peer = 0; peer < call.ranks; ++peer) {
    checksum += checksum_of(call.rank, peer, inputs[peer].nbytes) -
                checksum_of(peer, call.rank, outputs[peer].nbytes);
  }
  const std::vector<std::byte> own = inlined(inputs, call.ranks);
  const Records records = call.collective.round(bytes_of(checksum), own);
  checksum = 0;
  for (const Bytes record : records) checksum += peek<std::uint64_t>(record);
  if (checksum != 0) explain_sizes(call, outputs, inputs);

  std::vector<Mesh::Send> sends;
  std::vector<Mesh::Receive> receives;
  for (std::size_t step = 1; step < call.ranks; ++step) {
    const std::size_t peer = (call.rank + step) % call.ranks;
    if (own.empty() && inputs[peer].nbytes != 0) {
      inputs[peer].read(sent[peer].data());
      sends.push_back({static_cast<int>(peer), sent[peer]});
    }
    if (const Bytes theirs = records[peer].subspan(sizeof checksum); !theirs.empty()) {
      const auto at = peek<std::uint32_t>(theirs.subspan(call.rank * sizeof(std::uint32_t)));
      outputs[peer].write(theirs.data() + at);
    } else if (outputs[peer].nbytes != 0) {
      receives.push_back({static_cast<int>(peer), received[peer]});
    }
  }
  call.collective.or_poison([&] { call.network.transfer(sends, receives, invocation.caller); });
  for (const Mesh::Receive& each : receives)
    outputs[static_cast<std::size_t>(each.peer)].write(each.room.data());
  outputs[call.rank].copy_from(inputs[call.rank]);
}

}  // namespace symmem::engine

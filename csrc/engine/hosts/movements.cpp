// The collectives across hosts that only copy.
#include <bit>

#include "engine/hosts/call.hpp"
#include "engine/hosts/several_hosts.hpp"

namespace symmem::engine {

// One rank of each host speaks for it, and the speakers form a binomial tree.
void SeveralHosts::broadcast(const Invocation& invocation, const Operand& tensor,
                             std::size_t root) {
  CrossHostCall call(invocation);
  if (call.fits_round(tensor.nbytes, 1)) {
    const Records records = call.gather(Concatenated(call.rank == root ? tensor : Operand{}));
    if (call.rank != root) tensor.write(records[root].data());
    return;
  }
  // Hosts are numbered from the root's.
  const std::size_t top = call.exchange.host_of(static_cast<int>(root));
  const std::size_t place = (call.host + call.hosts - top) % call.hosts;
  const auto speaker = [&](std::size_t of) {
    return of == 0 ? static_cast<int>(root) : call.exchange.leader((top + of) % call.hosts);
  };
  const auto ours = static_cast<std::size_t>(speaker(place));
  const PackedPieces packed = call.collective.attempt(
      [&] { return PackedPieces(Pieces(call.rank == ours ? tensor : Operand{}, 1), 1); });
  call.after_round([&] {
    if (call.rank == ours) {
      if (place == 0) {
        tensor.read(packed[0].data());
      } else {
        const int parent = speaker(place - std::bit_floor(place));
        call.transfer({}, std::array{CrossHostCall::Receive{parent, packed[0]}});
        tensor.write(packed[0].data());
      }
      std::vector<CrossHostCall::Send> sends;
      for (std::size_t far = std::bit_ceil(place + 1); place + far < call.hosts; far *= 2)
        sends.push_back({speaker(place + far), packed[0]});
      call.transfer(sends, {});
    }
    call.spread(ours, packed[0].data(), tensor.nbytes, tensor);
  });
}

namespace {

/// Fills the outputs that are for the ranks of this host. `strip` is a buffer.
void gather_within_host(const CrossHostCall& call, const Pieces& outputs, const Operand& tensor,
                        std::byte* strip) {
  constexpr std::size_t kStrip = CrossHostCall::kStripBytes;
  const std::size_t first = call.leader(call.host);
  const std::size_t count = call.ranks_on(call.host);
  std::size_t longest = 0;
  for (std::size_t each = 0; count > 1 && each < count; ++each)
    longest = std::max(longest, outputs[first + each].nbytes);
  const Concatenated input(tensor);
  for (std::size_t at = 0; at < longest; at += kStrip) {
    const Records here =
        call.exchange.gather_here(input.read(at, tensor.slice(at, kStrip).nbytes, strip),
                                  static_cast<int>(first), call.collective.caller());
    for (std::size_t each = 0; each < count; ++each) {
      if (first + each != call.rank)
        outputs[first + each].slice(at, kStrip).write(here[each].data());
    }
  }
  outputs[call.rank].copy_from(tensor);
}

/// The leaders send each other their hosts' outputs.
void swap_outputs(const CrossHostCall& call, const Pieces& outputs, const PackedPieces& packed) {
  std::vector<CrossHostCall::Send> sends;
  std::vector<CrossHostCall::Receive> receives;
  for (std::size_t rank = 0; rank < call.ranks; ++rank) {
    if (outputs[rank].nbytes == 0) continue;
    if (const std::size_t host = call.exchange.host_of(static_cast<int>(rank)); host != call.host) {
      receives.push_back({call.exchange.leader(host), packed[rank]});
      continue;
    }
    outputs[rank].read(packed[rank].data());
    for (std::size_t step = 1; step < call.hosts; ++step)
      sends.push_back({call.exchange.leader((call.host + step) % call.hosts), packed[rank]});
  }
  call.transfer(sends, receives);
}

}  // namespace

void SeveralHosts::all_gather(const Invocation& invocation, const Pieces& outputs,
                              const Operand& tensor) {
  CrossHostCall call(invocation);
  // A round is an all-gather, so it sends no byte in vain.
  if (outputs.longest() * call.ranks <= CrossHostCall::kStripBytes) {
    const Records records = call.gather(Concatenated(tensor));
    for (std::size_t rank = 0; rank < call.ranks; ++rank) outputs[rank].write(records[rank].data());
    return;
  }
  const PrivateCopy strip = call.collective.attempt(
      [&] { return PrivateCopy(tensor.plain() ? 0 : CrossHostCall::kStripBytes); });
  const PackedPieces packed = call.collective.attempt(
      [&] { return PackedPieces(call.is_leader() ? outputs : Pieces(Operand{}, 1), call.ranks); });
  call.after_round([&] {
    gather_within_host(call, outputs, tensor, strip.data());
    if (call.is_leader()) swap_outputs(call, outputs, packed);
    for (std::size_t rank = 0; rank < call.ranks; ++rank) {
      if (call.exchange.host_of(static_cast<int>(rank)) == call.host) continue;
      call.spread(call.leader(call.host), packed[rank].data(), outputs[rank].nbytes, outputs[rank]);
      if (call.is_leader()) outputs[rank].write(packed[rank].data());
    }
  });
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

/// Makes a record of each piece's offset and then the pieces for other ranks; or an empty one if
/// that is too large.
std::vector<std::byte> inlined(const CrossHostCall& call, const Pieces& inputs) {
  std::vector<std::uint32_t> offsets;
  std::size_t end = call.ranks * sizeof(std::uint32_t);
  for (std::size_t peer = 0; peer < call.ranks; ++peer) {
    offsets.push_back(static_cast<std::uint32_t>(end));
    if (peer != call.rank) end += inputs[peer].nbytes;
  }
  std::vector<std::byte> record;
  if (end == offsets.front() || !call.fits_round(end, call.ranks)) return record;
  append(record, std::as_bytes(std::span(offsets)));
  record.resize(end);
  for (std::size_t peer = 0; peer < call.ranks; ++peer) {
    if (peer != call.rank) inputs[peer].read(record.data() + offsets[peer]);
  }
  return record;
}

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
  const std::vector<std::byte> own = inlined(call, inputs);
  const Records records = call.collective.round(bytes_of(checksum), own);
  checksum = 0;
  for (const Bytes record : records) checksum += peek<std::uint64_t>(record);
  if (checksum != 0) explain_sizes(call, outputs, inputs);

  std::vector<CrossHostCall::Send> sends;
  std::vector<CrossHostCall::Receive> receives;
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
  call.collective.or_poison([&] { call.transfer(sends, receives); });
  for (const CrossHostCall::Receive& each : receives)
    outputs[static_cast<std::size_t>(each.peer)].write(each.room.data());
  outputs[call.rank].copy_from(inputs[call.rank]);
}

}  // namespace symmem::engine

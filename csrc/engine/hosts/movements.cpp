// The collectives across hosts that only copy.
#include <bit>

#include "engine/hosts/call.hpp"
#include "engine/hosts/several_hosts.hpp"
#include "engine/overlap.hpp"

namespace symmem::engine {
namespace {

/// Operands to send to other ranks, and operands to fill from them. Both ends cut each into the
/// same blocks. If all are plain, all blocks cross at once; otherwise the first block of each does,
/// then the second, and so on, through buffers.
class Shipment {
 public:
  explicit Shipment(const CrossHostCall& call)
      : call_(call),
        block_(std::clamp(std::bit_floor((std::size_t{32} << 20U) / call.ranks),
                          std::size_t{64} << 10U, std::size_t{2} << 20U)) {}

  void send(const Operand& data, std::vector<int> to) { add({data, true, std::move(to)}); }
  void receive(const Operand& room, int from) { add({room, false, {from}}); }

  /// The size of the buffer that `move` needs.
  [[nodiscard]] std::size_t buffer_bytes() const noexcept { return buffer_bytes_; }

  /// `meanwhile` runs while the first blocks cross.
  void move(std::byte* buffer, std::function<void()> meanwhile = {}) const {
    if (longest_ == 0 && meanwhile) meanwhile();
    const std::size_t step = buffer_bytes_ == 0 ? longest_ : block_;
    for (std::size_t start = 0; start < longest_; start += step) {
      std::vector<CrossHostCall::Send> sends;
      std::vector<CrossHostCall::Receive> receives;
      for_each_block(start, step, buffer, [&](const Item& item, Operand block, std::byte* memory) {
        if (item.sending) block.read(memory);
        for (const int peer : item.peers) {
          item.sending ? sends.push_back({peer, {memory, block.nbytes}})
                       : receives.push_back({peer, {memory, block.nbytes}});
        }
      });
      call_.exchange.transfer(sends, receives, call_.collective.caller(),
                              std::exchange(meanwhile, {}));
      for_each_block(start, step, buffer, [](const Item& item, Operand block, std::byte* memory) {
        if (!item.sending) block.write(memory);
      });
    }
  }

 private:
  struct Item {
    Operand operand;
    bool sending;
    std::vector<int> peers;
    std::size_t buffer_at = 0;
  };

  void add(Item item) {
    if (item.peers.empty()) return;
    item.buffer_at = buffer_bytes_;
    if (!item.operand.plain()) buffer_bytes_ += std::min(item.operand.nbytes, block_);
    longest_ = std::max(longest_, item.operand.nbytes);
    items_.push_back(std::move(item));
  }

  /// Calls `visit` for each block in a range of the operands, with the memory that travels for it.
  template <class Visit>
  void for_each_block(std::size_t start, std::size_t length, std::byte* buffer,
                      const Visit& visit) const {
    for (std::size_t at = start; at < start + length; at += block_) {
      for (const Item& item : items_) {
        const Operand block = item.operand.slice(at, block_);
        if (block.nbytes != 0)
          visit(item, block, block.plain() ? block.data : buffer + item.buffer_at);
      }
    }
  }

  const CrossHostCall& call_;
  const std::size_t block_;
  std::vector<Item> items_;
  std::size_t longest_ = 0;
  std::size_t buffer_bytes_ = 0;
};

/// The memory that receives a rank's outputs. A rank that `forwards` them to others reads them
/// back, so if they overlap, as those of `[scratch] * ranks` do, it receives into a private copy.
class Destination {
 public:
  /// Construct it before the round, so that a rank without the memory makes all raise.
  Destination(CrossHostCall& call, const Pieces& outputs, std::size_t count, bool forwards)
      : outputs_(outputs) {
    if (!forwards || !may_overlap(outputs, count)) return;
    const Concatenated all(outputs, count);
    const Operand whole =
        copy_.emplace(call.collective.attempt([&] { return PrivateCopy(all.nbytes()); })).operand();
    for (std::size_t piece = 0; piece < count; ++piece)
      copies_.push_back(whole.slice(all.start(piece), outputs[piece].nbytes));
  }

  [[nodiscard]] Pieces pieces() const { return copy_ ? Pieces(copies_) : outputs_; }

  void fill_outputs() const {
    for (std::size_t piece = 0; piece < copies_.size(); ++piece)
      outputs_[piece].write(copies_[piece].data);
  }

 private:
  Pieces outputs_;
  std::optional<PrivateCopy> copy_;
  std::vector<Operand> copies_;
};

}  // namespace

// One rank of each host speaks for it, and the speakers form a binomial tree.
void SeveralHosts::broadcast(const Invocation& invocation, const Operand& tensor,
                             std::size_t root) {
  CrossHostCall call(invocation, scratch_);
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
  const Destination destination(call, Pieces(tensor, 1), 1, call.rank == ours && place != 0);
  const Operand data = destination.pieces()[0];
  Shipment from_parent(call);
  Shipment to_children(call);
  if (call.rank == ours) {
    if (place != 0) from_parent.receive(data, speaker(place - std::bit_floor(place)));
    std::vector<int> children;
    for (std::size_t far = std::bit_ceil(place + 1); place + far < call.hosts; far *= 2)
      children.push_back(speaker(place + far));
    to_children.send(data, std::move(children));
  }
  std::byte* buffer =
      call.reserve(std::max(from_parent.buffer_bytes(), to_children.buffer_bytes()));
  call.after_round([&] {
    from_parent.move(buffer);
    to_children.move(buffer);
    call.spread(ours, data, data);
  });
  destination.fill_outputs();
}

namespace {

/// Fills the outputs that are for the ranks of this host.
void gather_within_host(const CrossHostCall& call, const Pieces& outputs, const Operand& tensor) {
  constexpr std::size_t kStrip = CrossHostCall::kStripBytes;
  const std::size_t first = call.leader(call.host);
  const std::size_t count = call.ranks_on(call.host);
  std::size_t longest = 0;
  for (std::size_t each = 0; count > 1 && each < count; ++each)
    longest = std::max(longest, outputs[first + each].nbytes);
  const Concatenated input(tensor);
  for (std::size_t at = 0; at < longest; at += kStrip) {
    const Records here =
        call.exchange.gather_here(input.read(at, tensor.slice(at, kStrip).nbytes, call.strip),
                                  static_cast<int>(first), call.collective.caller());
    for (std::size_t each = 0; each < count; ++each) {
      if (first + each != call.rank)
        outputs[first + each].slice(at, kStrip).write(here[each].data());
    }
  }
  outputs[call.rank].copy_from(tensor);
}

/// The leaders send each other their hosts' outputs.
Shipment swap_of_outputs(const CrossHostCall& call, const Pieces& outputs) {
  Shipment shipment(call);
  if (!call.is_leader()) return shipment;
  std::vector<int> others;
  for (std::size_t step = 1; step < call.hosts; ++step)
    others.push_back(call.exchange.leader((call.host + step) % call.hosts));
  for (std::size_t rank = 0; rank < call.ranks; ++rank) {
    const std::size_t host = call.exchange.host_of(static_cast<int>(rank));
    host == call.host ? shipment.send(outputs[rank], others)
                      : shipment.receive(outputs[rank], call.exchange.leader(host));
  }
  return shipment;
}

}  // namespace

void SeveralHosts::all_gather(const Invocation& invocation, const Pieces& outputs,
                              const Operand& tensor) {
  CrossHostCall call(invocation, scratch_);
  // A round is an all-gather, so it sends no byte in vain.
  if (outputs.longest() * call.ranks <= CrossHostCall::kStripBytes) {
    const Records records = call.gather(Concatenated(tensor));
    for (std::size_t rank = 0; rank < call.ranks; ++rank) outputs[rank].write(records[rank].data());
    return;
  }
  const Destination destination(call, outputs, call.ranks, call.is_leader());
  const Pieces pieces = destination.pieces();
  const Shipment swap = swap_of_outputs(call, pieces);
  std::byte* buffer = call.reserve(swap.buffer_bytes());
  call.after_round([&] {
    gather_within_host(call, pieces, tensor);
    swap.move(buffer);
    for (std::size_t rank = 0; rank < call.ranks; ++rank) {
      if (call.exchange.host_of(static_cast<int>(rank)) != call.host)
        call.spread(call.leader(call.host), pieces[rank], pieces[rank]);
    }
  });
  destination.fill_outputs();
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

/// What a rank's record has before any pieces.
struct Preamble {
  std::uint64_t checksum = 0;
  std::uint64_t longest_for_neighbour = 0;  ///< It is 0 if the pieces are in the record.
};

/// Moves the pieces between this host's ranks that did not come in the round. `longest` has, for
/// each of those ranks, what its Preamble says.
void swap_within_host(const CrossHostCall& call, const Pieces& outputs, const Pieces& inputs,
                      std::span<const std::size_t> longest) {
  constexpr std::size_t kStrip = CrossHostCall::kStripBytes;
  const std::size_t first = call.leader(call.host);
  const std::size_t self = call.rank - first;
  const std::size_t count = longest.size();
  for (std::size_t at = 0; at < std::ranges::max(longest); at += kStrip) {
    for (std::size_t step = 1; step < count; ++step) {
      const std::size_t from = (self + count - step) % count;
      const Concatenated strip(at < longest[self]
                                   ? inputs[first + ((self + step) % count)].slice(at, kStrip)
                                   : Operand{});
      const Records here =
          call.exchange.gather_here(strip.read(0, strip.nbytes(), call.strip),
                                    static_cast<int>(call.rank), call.collective.caller());
      outputs[first + from].slice(at, here[from].size()).write(here[from].data());
    }
  }
  outputs[call.rank].copy_from(inputs[call.rank]);
}

}  // namespace

// A rank with little to send puts it in the round. All else goes straight to its receiver, through
// shared memory if that is on the same host.
void SeveralHosts::alltoallv(const Invocation& invocation, const Pieces& outputs,
                             const Pieces& inputs) {
  CrossHostCall call(invocation, scratch_);
  // Which pieces will come in the round is not known yet, so there must be room for all.
  Shipment all(call);
  for (std::size_t peer = 0; peer < call.ranks; ++peer) {
    all.send(inputs[peer], {static_cast<int>(peer)});
    all.receive(outputs[peer], static_cast<int>(peer));
  }
  std::byte* buffer = call.reserve(all.buffer_bytes());
  const auto is_here = [&](std::size_t peer) {
    return call.exchange.host_of(static_cast<int>(peer)) == call.host;
  };
  const std::vector<std::byte> own = inlined(call, inputs);
  Preamble preamble;
  for (std::size_t peer = 0; peer < call.ranks; ++peer) {
    preamble.checksum += checksum_of(call.rank, peer, inputs[peer].nbytes) -
                         checksum_of(peer, call.rank, outputs[peer].nbytes);
    if (own.empty() && peer != call.rank && is_here(peer))
      preamble.longest_for_neighbour =
          std::max(preamble.longest_for_neighbour, inputs[peer].nbytes);
  }
  const Records records = call.collective.round(bytes_of(preamble), own);
  std::uint64_t checksum = 0;
  std::vector<std::size_t> longest;
  for (std::size_t peer = 0; peer < call.ranks; ++peer) {
    const auto theirs = peek<Preamble>(records[peer]);
    checksum += theirs.checksum;
    if (is_here(peer)) longest.push_back(theirs.longest_for_neighbour);
  }
  if (checksum != 0) explain_sizes(call, outputs, inputs);

  Shipment rest(call);
  for (std::size_t step = 1; step < call.ranks; ++step) {
    const std::size_t peer = (call.rank + step) % call.ranks;
    if (own.empty() && !is_here(peer)) rest.send(inputs[peer], {static_cast<int>(peer)});
    if (const Bytes theirs = records[peer].subspan(sizeof(Preamble)); !theirs.empty()) {
      const auto at = peek<std::uint32_t>(theirs.subspan(call.rank * sizeof(std::uint32_t)));
      outputs[peer].write(theirs.data() + at);
    } else if (!is_here(peer)) {
      rest.receive(outputs[peer], static_cast<int>(peer));
    }
  }
  call.collective.or_poison(
      [&] { rest.move(buffer, [&] { swap_within_host(call, outputs, inputs, longest); }); });
}

}  // namespace symmem::engine

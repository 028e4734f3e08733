#include "collectives/context.hpp"

#include <algorithm>
#include <bit>

namespace symmem::collectives {
namespace {

host::SharedMemoryExchange& shared_memory_of(Collective& collective) {
  if (auto* shared = dynamic_cast<host::SharedMemoryExchange*>(&collective.exchange())) {
    return *shared;
  }
  throw Error(ErrorKind::backend_unavailable,
              "collectives over CPU memory need all ranks of the group on one host, but these are "
              "on different hosts; torch.distributed's \"symmem\" backend can span hosts");
}

}  // namespace

CollectiveContext::CollectiveContext(Group& group, const Signature& signature, Caller& caller)
    : collective_(group, signature, caller),
      exchange_(shared_memory_of(collective_)),
      rank_(static_cast<std::size_t>(group.rank())),
      size_(static_cast<std::size_t>(group.size())) {
  if (signature.nbytes.value_or(kBriefBytes + 1) > kBriefBytes) caller.will_block();
}

bool CollectiveContext::any_exposed() const {
  return std::ranges::any_of(
      records_, [](Bytes record) { return peek<Header>(record).exposed != Exposed::none; });
}

bool CollectiveContext::begin_direct(const Operand& operand, Exposed exposed,
                                     Addresses<std::byte>& operands) {
  const std::optional<Header> own = expose(operand, exposed);
  if (!own) return false;
  round(*own, 0);

  bool all_mapped = true;
  for (std::size_t rank = 0; rank < size_; ++rank) {
    const auto theirs = peek<Header>(records_[rank]);
    // A collective heap frees by vote, and does not look at holds. There, a block is safe only from
    // a peer that has a lease on its counterpart, since that peer cannot vote to free it.
    if (theirs.exposed != own->exposed || theirs.serial != own->serial) {
      exposure_.reset();
      return false;
    }
    all_mapped = all_mapped && theirs.segments_mapped &&
                 theirs.location.segment_offset == exchange_.last_mapped().segments[rank];
  }
  operands[rank_] = operand.data;
  if (!all_mapped) return map_new_segments(operand.nbytes, operands);
  collective_.attempt([&] { hold_peer_operands(operands); });
  return true;
}

void CollectiveContext::end_direct() {
  // The holds go before the round, so that a tensor dropped right after the call is freed at once.
  holds_.clear();
  round({}, 0);
  exposure_.reset();
}

// A rank that gives up may free its input while a peer is reading it. The peer then reads garbage
// or nothing, and its last round fails.
bool CollectiveContext::pull(const Pieces& outputs, const Pieces& inputs) {
  const host::LocalRanks& local = *exchange_.local_ranks();
  bool plain = true;
  for (std::size_t rank = 0; rank < size_; ++rank)
    plain = plain && outputs[rank].plain() && inputs[rank].plain();
  stage(plain ? size_ * sizeof(host::ForeignMemory) : 0, [&](std::byte* chunk) {
    for (std::size_t rank = 0; rank < size_; ++rank) {
      const auto piece = host::ForeignMemory::of(inputs[rank].data, local.endpoint->id());
      std::memcpy(chunk + (rank * sizeof piece), &piece, sizeof piece);
    }
  });
  const auto is_empty = [](Bytes record) { return record.size() == sizeof(Header); };
  if (std::ranges::any_of(records_, is_empty)) return false;

  bool allowed = true;
  for (std::size_t step = 1; allowed && step < size_; ++step) {
    const std::size_t peer = (rank_ + step) % size_;
    const auto piece = peek<host::ForeignMemory>(
        records_[peer].subspan(sizeof(Header) + (rank_ * sizeof(host::ForeignMemory))));
    allowed = piece.read({outputs[peer].data, outputs[peer].nbytes}, local.peers[peer]->id());
  }
  round({}, allowed ? 1 : 0);
  return exchange_.may_pull() = std::ranges::none_of(records_, is_empty);
}

/// Returns the header that tells peers where the operand is, or nothing if they cannot reach it.
std::optional<CollectiveContext::Header> CollectiveContext::expose(const Operand& operand,
                                                                   Exposed exposed) {
  if (!operand.lease) return std::nullopt;
  const Lease& lease = *operand.lease;
  Header header{.exposed = exposed,
                .segments_mapped = exchange_.last_mapped().unmapped == count_unmapped()};
  try {
    auto [key, exposure] = lease.heap().expose(lease);
    header.location = std::bit_cast<host::Location>(key);
    exposure_ = std::move(exposure);
  } catch (const Error&) {
    return std::nullopt;  // The holder table is full.
  }
  header.location.offset += static_cast<std::uint64_t>(operand.data - lease.data());
  // The low 48 bits are enough to tell apart the allocations that can be alive together.
  for (std::uint64_t serial = lease->serial; std::byte& part : header.serial) {
    part = static_cast<std::byte>(serial);
    serial >>= 8U;
  }
  return header;
}

std::size_t CollectiveContext::count_unmapped() const noexcept {
  std::size_t count = 0;
  for (const auto& peer : exchange_.local_ranks()->peers) count += peer ? peer->unmapped() : 0;
  return count;
}

void CollectiveContext::hold_peer_operands(Addresses<std::byte>& operands) {
  const host::LocalRanks& local = *exchange_.local_ranks();
  holds_.clear();
  holds_.reserve(size_ - 1);
  for (std::size_t rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    const host::Location location = peek<Header>(records_[rank]).location;
    operands[rank] = holds_.emplace_back(*local.peers[rank], local.endpoint->id(), location).base();
  }
}

/// Holds the peers' operands when that may take a new mapping. A rank can be out of address space
/// for it, so one more round makes sure that none is before anybody writes. If one is, all stage.
bool CollectiveContext::map_new_segments(std::size_t nbytes, Addresses<std::byte>& operands) {
  host::SharedMemoryExchange::LastMapped& last = exchange_.last_mapped();
  std::size_t largest = 0;
  for (std::size_t rank = 0; rank < size_; ++rank) {
    const host::Location location = peek<Header>(records_[rank]).location;
    last.segments[rank] = location.segment_offset;
    if (rank != rank_) largest = std::max(largest, location.segment_size);
  }
  last.unmapped.reset();
  // A segment stays mapped after the call. Where address space is scarce, an operand that is a
  // small part of one is not worth it.
  if (nbytes >= largest / 4 || !host::address_space_is_limited()) {
    try {
      exchange_.local_ranks()->endpoint->retry_after_trim([&] { hold_peer_operands(operands); });
      last.unmapped = count_unmapped();
    } catch (const Error&) {
      holds_.clear();  // If the cause is a peer that gave up, the round below fails and names it.
    }
  }
  round({.segments_mapped = last.unmapped.has_value()}, 0);
  const auto mapped = [](Bytes record) { return peek<Header>(record).segments_mapped; };
  if (std::ranges::all_of(records_, mapped)) return true;
  holds_.clear();
  exposure_.reset();
  return false;
}

}  // namespace symmem::collectives

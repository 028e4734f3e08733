#include "collectives/context.hpp"

#include <algorithm>
#include <bit>
#include <exception>

namespace symmem::collectives {
namespace {

/// A chunk of a few lines arrives sooner beside its stamp than in a traded cell.
constexpr std::size_t kTradeAboveBytes = 256;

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

void CollectiveContext::choose(Algorithm algorithm, std::size_t nbytes) {
  // A reduction has to read each byte anyway, so the kernel would save it no copy.
  const bool only_copies = algorithm >= Algorithm::broadcast;
  const bool timing = static_cast<bool>(choice_);
  host::SharedMemoryExchange::Staging& staging = exchange_.staging();
  choice_ = staging.tuners.choose(static_cast<int>(algorithm), nbytes,
                                  {.to_peer = Stores::streaming,
                                   .to_result = only_copies ? Stores::streaming : Stores::plain,
                                   .short_chunks = true,
                                   .pulled = only_copies},
                                  staging.distance);
  if (choice_ && !timing) started_ = Clock::now();
}

CollectiveContext::ChunkHeader CollectiveContext::place_chunk(std::size_t nbytes,
                                                              Readers readers) const noexcept {
  const host::SharedMemoryExchange::Staging& staging = exchange_.staging();
  ChunkHeader header{.distance = staging.rangefinder.distance(),
                     .last_took = staging.last_took.count(),
                     .last_ended = staging.last_ended.time_since_epoch().count()};
  if (way().short_chunks && nbytes <= kShortChunkBytes) {
    // Short chunks take turns in the parts of a cell, so the two cells make a ring of eight.
    header.at = exchange_.rounds() / 2 * kShortChunkBytes % kChunkBytes;
  } else if (size_ == 2 && readers == Readers::peers && nbytes > kTradeAboveBytes) {
    // In round r, each rank stages in its own cell and lends it. In round r + 1, each stages in the
    // cell that it has just read. In round r + 2, each has read its own cell, and writes it again.
    header.borrowed = staging.lent_in == exchange_.rounds();
    header.lent = !header.borrowed;
  }
  return header;
}

std::byte* CollectiveContext::chunk_for(const ChunkHeader& header) const noexcept {
  if (!header.borrowed) return next_chunk() + header.at;
  return exchange_.record_of(1 - rank_).data() + host::SharedMemoryExchange::kAlignedAt;
}

const std::byte* CollectiveContext::staged(std::size_t rank) const {
  const auto header = peek<ChunkHeader>(records_[rank]);
  if (!header.borrowed) return records_[rank].data() + sizeof header + header.at;
  return exchange_.record_of(1 - rank, /*earlier=*/1).data() +
         host::SharedMemoryExchange::kAlignedAt;
}

void CollectiveContext::send_chunk(const ChunkHeader& header, std::size_t nbytes) {
  const auto send = [&] {
    const Bytes chunk(next_chunk(), header.borrowed ? 0 : header.at + nbytes);
    records_ = collective_.round(bytes_of(header), chunk);
  };
  if (std::exchange(has_staged_, true) || !choice_) return send();

  const Clock::time_point before = Clock::now();
  exchange_.beacon(rank_).light(exchange_.rounds());
  send();
  exchange_.staging().rangefinder.sample(exchange_.beacon((rank_ + 1) % size_));
  started_ += Clock::now() - before;
}

void CollectiveContext::note_chunk_headers() {
  host::SharedMemoryExchange::Staging& staging = exchange_.staging();
  const bool lent = size_ == 2 && peek<ChunkHeader>(records_[1 - rank_]).lent;
  staging.lent_in = lent ? std::optional(exchange_.rounds()) : std::nullopt;
  if (staging.last_took != Clock::duration::zero()) record_last_call();
}

void CollectiveContext::note_time() noexcept {
  if (std::uncaught_exceptions() != 0) return;  // The ranks may not have made the same choice.
  host::SharedMemoryExchange::Staging& staging = exchange_.staging();
  staging.last_choice = choice_;
  staging.last_ended = Clock::now();
  staging.last_took = staging.last_ended - started_;
}

// A timed call stages at least once, which clears the previous call's time on all ranks. So if all
// have sent a time, it is that of the same call. Their clocks may differ, so all go by rank 0's.
void CollectiveContext::record_last_call() {
  host::SharedMemoryExchange::Staging& staging = exchange_.staging();
  staging.last_took = {};
  Clock::duration total{};
  host::Distance farthest = host::Distance::near;
  for (const Bytes record : records_) {
    const auto theirs = peek<ChunkHeader>(record);
    if (theirs.last_took == 0) return;
    total += Clock::duration(theirs.last_took);
    farthest = std::max(farthest, theirs.distance);
  }
  staging.distance = farthest;
  const Clock::duration ended(peek<ChunkHeader>(records_[0]).last_ended);
  staging.last_choice.record(total / static_cast<Clock::rep>(size_), Clock::time_point(ended));
}

bool CollectiveContext::any_exposed() const {
  return std::ranges::any_of(records_,
                             [](Bytes record) { return peek<Exposed>(record) != Exposed::none; });
}

bool CollectiveContext::begin_direct(const Operand& operand, Exposed exposed,
                                     Addresses<std::byte>& operands) {
  const std::optional<Header> own = expose(operand, exposed);
  if (!own) return false;
  round(*own);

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
  round({});
  exposure_.reset();
}

// A rank that gives up may free its input while a peer is reading it. The peer then reads garbage
// or nothing, and its last round fails.
bool CollectiveContext::pull(const Pieces& outputs, const Pieces& inputs) {
  const host::LocalRanks& local = *exchange_.local_ranks();
  bool plain = true;
  for (std::size_t rank = 0; rank < size_; ++rank)
    plain = plain && outputs[rank].plain() && inputs[rank].plain();
  stage(plain ? size_ * sizeof(host::ForeignMemory) : 0, Readers::all, [&](std::byte* chunk) {
    for (std::size_t rank = 0; rank < size_; ++rank) {
      const auto piece = host::ForeignMemory::of(inputs[rank].data, &local.endpoint->id());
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
  send_chunk({}, allowed ? 1 : 0);
  return exchange_.staging().may_pull = std::ranges::none_of(records_, is_empty);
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
  round({.segments_mapped = last.unmapped.has_value()});
  const auto mapped = [](Bytes record) { return peek<Header>(record).segments_mapped; };
  if (std::ranges::all_of(records_, mapped)) return true;
  holds_.clear();
  exposure_.reset();
  return false;
}

}  // namespace symmem::collectives

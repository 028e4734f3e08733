#include "host/exchange.hpp"

#include <algorithm>
#include <bit>

namespace symmem::host {
namespace {

std::size_t bytes_of_exchange(std::size_t ranks) noexcept {
  return round_up(ranks * SharedMemoryExchange::kBytesPerRank, page_size());
}

}  // namespace

/// Why no further round can complete. All zeros means that nothing is wrong.
struct SharedMemoryExchange::Abort {
  // NOLINTNEXTLINE(performance-enum-size): a stamp is compared as one word, so it has no padding.
  enum class Reason : std::uint16_t { none, late, dead, gave_up, lost_peer, left };
  Reason reason;
  std::uint16_t rank;
};

struct SharedMemoryExchange::Cell {
  struct Stamp {
    std::uint32_t round;
    Abort abort;
  };

  // This word holds a Stamp. It is sequentially consistent: setting it publishes the record, and
  // the Doorbell needs that order to lose no wake-up.
  alignas(64) std::atomic<std::uint64_t> stamp;
  // The length of the whole record, which may go on in later steps. Before the stamp is set, it may
  // hold a hint that the rank is ready. Relaxed: the stamp publishes the length.
  std::atomic<std::uint64_t> length_word;
  std::array<std::byte, kRecordBytes> record;

  [[nodiscard]] std::uint64_t length() const noexcept {
    return length_word.load(std::memory_order_relaxed);
  }
  [[nodiscard]] Stamp read() const noexcept { return std::bit_cast<Stamp>(stamp.load()); }

  bool replace(Stamp expected, Stamp desired) noexcept {
    auto before = std::bit_cast<std::uint64_t>(expected);
    return stamp.compare_exchange_strong(before, std::bit_cast<std::uint64_t>(desired));
  }
};

SharedFile SharedMemoryExchange::create_file(std::size_t ranks, std::size_t exchanges) {
  static_assert((2 * sizeof(Cell)) + sizeof(Beacon) == kBytesPerRank &&
                (offsetof(Cell, record) + kAlignedAt) % 64 == 0);
  const std::size_t bytes = exchanges * bytes_of_exchange(ranks);
  SharedFile file = SharedFile::create("symmem-exchange", bytes);
  if (overcommit_is_off()) file.commit(0, bytes);
  return file;
}

SharedMemoryExchange::SharedMemoryExchange(std::shared_ptr<Endpoint> endpoint,
                                           std::vector<std::shared_ptr<Peer>> peers,
                                           const SharedFile& file, std::size_t index)
    : endpoint_(std::move(endpoint)),
      local_ranks_(std::make_shared<const LocalRanks>(LocalRanks{endpoint_, std::move(peers)})),
      peers_(local_ranks_->peers),
      rank_(static_cast<std::size_t>(std::ranges::find(peers_, nullptr) - peers_.begin())),
      mapped_(file, index * bytes_of_exchange(peers_.size()), peers_.size() * kBytesPerRank),
      last_mapped_{std::vector<std::uint64_t>(peers_.size()), std::nullopt},
      records_(peers_.size()) {}

SharedMemoryExchange::~SharedMemoryExchange() {
  local_ranks_.reset();  // So that the endpoint can forget the peers that only this group needed.
  endpoint_->notice_deaths();
}

SharedMemoryExchange::Cell& SharedMemoryExchange::cell(std::size_t rank,
                                                       std::uint32_t round) const noexcept {
  return reinterpret_cast<Cell*>(mapped_.base())[(2 * rank) + (round % 2)];
}

Beacon& SharedMemoryExchange::beacon(std::size_t rank) const noexcept {
  std::byte* const after_cells = mapped_.base() + (2 * peers_.size() * sizeof(Cell));
  return reinterpret_cast<Beacon*>(after_cells)[rank];
}

std::span<std::byte, SharedMemoryExchange::kRecordBytes> SharedMemoryExchange::next_record()
    const noexcept {
  return cell(rank_, round_ + 1).record;
}

std::span<std::byte, SharedMemoryExchange::kRecordBytes> SharedMemoryExchange::record_of(
    std::size_t rank, std::uint32_t earlier) const noexcept {
  return cell(rank, round_ - earlier).record;
}

Records SharedMemoryExchange::all_gather(Parts record, Caller& caller) {
  std::size_t length = 0;
  std::byte* const begin = next_record().data();
  for (const Bytes part : record) {
    const std::size_t at = std::min(length, kRecordBytes);
    const std::size_t count = std::min(part.size(), kRecordBytes - at);
    if (count != 0 && part.data() != begin + at) std::memcpy(begin + at, part.data(), count);
    length += part.size();
  }
  step(length, caller);
  for (std::size_t rank = 0; rank < records_.size(); ++rank) {
    const Cell& theirs = cell(rank, round_);
    if (theirs.length() > kRecordBytes) return gather_long(record, caller);
    records_[rank] = Bytes(theirs.record).first(theirs.length());
  }
  long_records_.clear();
  return records_;
}

/// Goes on from a first step that showed some record to be too long for its cell.
Records SharedMemoryExchange::gather_long(Parts record, Caller& caller) {
  std::vector<std::byte> own;
  for (const Bytes part : record) append(own, part);
  std::vector<std::vector<std::byte>> gathered(records_.size());
  for (std::size_t done = kRecordBytes;; done += kRecordBytes) {
    bool more = false;
    for (std::size_t rank = 0; rank < gathered.size(); ++rank) {
      const Cell& theirs = cell(rank, round_);
      const std::size_t left = theirs.length() - gathered[rank].size();
      append(gathered[rank], Bytes(theirs.record).first(std::min(left, kRecordBytes)));
      more = more || left > kRecordBytes;
    }
    if (!more) break;
    if (done < own.size()) {
      std::memcpy(next_record().data(), &own[done], std::min(own.size() - done, kRecordBytes));
    }
    step(own.size(), caller);
  }
  long_records_ = std::move(gathered);
  std::ranges::copy(long_records_, records_.begin());
  return records_;
}

/// Stamps this rank's cell, whose record is in place, and waits for every peer's stamp.
void SharedMemoryExchange::step(std::size_t length, Caller& caller) {
  // The last rank to arrive then fetches the peers' first two lines while it waits for its own.
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    if (rank == rank_) continue;
    const Cell& theirs = cell(rank, round_ + 1);
    __builtin_prefetch(&theirs);
    if (length > kAlignedAt) __builtin_prefetch(&theirs.record[kAlignedAt]);
  }
  Cell& own = cell(rank_, round_ + 1);
  own.length_word.store(length, std::memory_order_relaxed);
  const std::uint32_t last = std::exchange(own_stamps_[(round_ + 1) % 2], round_ + 1);
  ++round_;
  if (!own.replace({last, {}}, {round_, {}})) fail(own.read().abort, nullptr);
  ring_all();
  try {
    for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
      if (rank != rank_) await(rank, caller);
    }
  } catch (const Error&) {
    throw;
  } catch (...) {
    // After Ctrl-C, a late rank must not complete the round and go on to write this rank's memory.
    for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
      exclude(rank, {Abort::Reason::gave_up, static_cast<std::uint16_t>(rank_)});
    }
    throw;
  }
}

void SharedMemoryExchange::await(std::size_t rank, Caller& caller) {
  using Reason = Abort::Reason;
  const Cell& theirs = cell(rank, round_);
  const auto settled = [&] {
    const Cell::Stamp stamp = theirs.read();
    return stamp.round == round_ || stamp.abort.reason != Reason::none;
  };
  // Checks all ranks that are still missing, not only `rank`: if rank 1 is late and rank 2 is dead,
  // the death must be reported now and not at the timeout.
  const auto inspect = [&] {
    if (abandoned_) exclude(rank, {Reason::gave_up, static_cast<std::uint16_t>(rank_)});
    for (std::size_t other = rank; other < peers_.size(); ++other) {
      const Cell::Stamp stamp = cell(other, round_).read();
      if (stamp.round == round_) continue;
      if (stamp.abort.reason != Reason::none) {
        exclude(rank, stamp.abort);
      } else if (peers_[other]->dead()) {
        const Abort death{Reason::dead, static_cast<std::uint16_t>(other)};
        if (exclude(other, death)) exclude(rank, death);
      }
    }
  };
  if (!endpoint_->holder_table().doorbell().wait(caller, settled, inspect)) {
    if (exclude(rank, {Reason::late, static_cast<std::uint16_t>(rank)})) {
      fail(theirs.read().abort, &caller);
    }
  }
  if (const Cell::Stamp stamp = theirs.read(); stamp.round != round_) fail(stamp.abort, nullptr);
}

/// Keeps `rank` from joining this round. False if it has joined already, or has been excluded.
bool SharedMemoryExchange::exclude(std::size_t rank, Abort abort) noexcept {
  Cell& theirs = cell(rank, round_);
  const Cell::Stamp stamp = theirs.read();
  if (stamp.round == round_ || stamp.abort.reason != Abort::Reason::none) return false;
  if (!theirs.replace(stamp, {stamp.round, abort})) return false;
  ring_all();
  return true;
}

void SharedMemoryExchange::abandon(ErrorKind why) noexcept {
  using Reason = Abort::Reason;
  Abort abort{Reason::left, static_cast<std::uint16_t>(rank_)};
  if (why == ErrorKind::peer_timeout) abort.reason = Reason::gave_up;
  if (why == ErrorKind::peer_lost) abort.reason = Reason::lost_peer;
  // Only the abort is set, and the stamps' round numbers stay. So a round that this rank has
  // already joined still completes.
  for (const std::uint32_t parity : {0U, 1U}) {
    Cell& own = cell(rank_, parity);
    Cell::Stamp stamp = own.read();
    while (stamp.abort.reason == Reason::none && !own.replace(stamp, {stamp.round, abort})) {
      stamp = own.read();
    }
  }
  abandoned_ = true;
  ring_all();
  endpoint_->holder_table().doorbell().ring();
}

void SharedMemoryExchange::check_peers() const {
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    const Abort abort = cell(rank, 0).read().abort;
    if (abort.reason != Abort::Reason::none && abort.reason != Abort::Reason::left) {
      fail(abort, nullptr);
    }
  }
}

bool SharedMemoryExchange::peers_are_ready() {
  // This is about what it costs to hand the round to another thread, and its result back.
  constexpr Seconds kLongestWait{100e-6};
  const std::uint32_t next = round_ + 1;
  const std::uint64_t ready_mark = (std::uint64_t{1} << 63U) | next;
  cell(rank_, next).length_word.store(ready_mark, std::memory_order_relaxed);
  Caller deadline(kLongestWait);
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    const Cell& theirs = cell(rank, next);
    for (int spins = 0; theirs.length() != ready_mark && theirs.read().round != next; ++spins) {
      if (deadline.time_left() < Seconds::zero()) return false;
      spins < Doorbell::kSpins ? cpu_relax() : std::this_thread::yield();
    }
  }
  return true;
}

void SharedMemoryExchange::ring_all() const noexcept {
  for (const auto& peer : peers_) {
    if (peer) peer->holder_table().doorbell().ring();
  }
}

/// Throws the error for `abort`. `timed_out` is the caller, if its own deadline was the cause.
void SharedMemoryExchange::fail(Abort abort, const Caller* timed_out) const {
  using Reason = Abort::Reason;
  std::vector<int> dead;
  std::vector<int> missing;
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    if (rank == rank_) continue;
    const Cell::Stamp stamp = cell(rank, round_).read();
    if (stamp.round != round_) missing.push_back(first_rank_ + static_cast<int>(rank));
    // A rank that reported a failure and then exited is not the one to blame.
    const bool reported = stamp.abort.rank == rank && stamp.abort.reason > Reason::dead;
    if (!reported && peers_[rank]->dead()) dead.push_back(first_rank_ + static_cast<int>(rank));
  }
  const int named = first_rank_ + abort.rank;
  switch (abort.reason) {
    case Reason::late:
      if (!timed_out)
        throw Error(ErrorKind::peer_timeout, "a peer timed out waiting for rank ", named);
      throw Error(ErrorKind::peer_timeout, ranks_text(missing), " did not join within ",
                  timed_out->timeout().count(), " s");
    case Reason::gave_up:
      throw Error(ErrorKind::peer_timeout, "rank ", named, " timed out or was interrupted");
    case Reason::left:
      throw Error(ErrorKind::peer_lost, "rank ", named, " has left the group");
    case Reason::lost_peer:
      if (dead.empty()) throw Error(ErrorKind::peer_lost, "rank ", named, " has lost a peer");
      throw Error(ErrorKind::peer_lost, ranks_text(dead), " exited or was killed");
    default:
      throw Error(ErrorKind::peer_lost, "rank ", named, " exited or was killed");
  }
}

}  // namespace symmem::host

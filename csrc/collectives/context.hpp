// How the data of one CPU collective reaches the other ranks on the host.
#pragma once

#include <algorithm>

#include "collectives/operand.hpp"
#include "core/heap.hpp"
#include "host/exchange.hpp"

namespace symmem::collectives {

/// One address for each rank of a group on one host.
template <class Byte>
using Addresses = std::array<Byte*, host::HolderTable::kSlots>;

/// Up to this size, a whole call can take less time than giving up the GIL and getting it back, or
/// than waking another thread.
constexpr std::size_t kBriefBytes = std::size_t{64} << 10U;

/// A rank's share of `nbytes`. Shares begin on cache lines, and so on elements.
struct Share {
  Share(std::size_t nbytes, std::size_t rank, std::size_t ranks) {
    const std::size_t each = round_up((nbytes + ranks - 1) / ranks, 64);
    at = std::min(rank * each, nbytes);
    size = std::min(each, nbytes - at);
  }
  std::size_t at;
  std::size_t size;
};

/// Which of its operands a rank exposes to its peers. All ranks must expose the same one.
enum class Exposed : std::uint8_t { none, input, output };

/// Who reads a staged chunk: all ranks, or only the peers of the rank that wrote it.
enum class Readers : std::uint8_t { all, peers };

/// The algorithms that are timed apart from each other. The reductions come first.
enum class Algorithm : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  all_gather,
  all_to_all,
  gather_or_scatter,
};

/// The rounds of one collective in a group on one host. An algorithm moves its data in one of these
/// ways, and tries them in this order:
///
///  * Direct. Every rank's operand is symmetric. Each rank holds its peers' blocks, works straight
///    on them, drops the holds and runs a closing round. The operands need not be counterparts, and
///    no rendezvous is used or made. If the call fails on one rank while another is still at work,
///    that one's hold keeps the block pending.
///  * Pulled. The kernel copies large pieces out of the peers' ordinary memory, where it allows
///    that.
///  * Staged. The data is copied through the exchange's cells, one chunk a round. The first chunk
///    travels in the round that compares the calls, so a small collective takes one round.
///
/// Writing over lines that another core has just read is slow, since each must first be taken back.
/// So two ranks trade cells: each puts its next chunk over the one that it has just read, if that
/// chunk's writer has no more use for it.
///
/// The group's tuners choose between pulling and staging, and among the forms of staging. Each rank
/// times its part in a call, and sends the figure with the next chunk that it stages, with its
/// distance from the next rank. So all ranks give their tuners the same figures, and choose alike
/// without a round of their own.
class CollectiveContext {
 public:
  /// The most that one round can stage.
  static constexpr std::size_t kChunkBytes =
      host::SharedMemoryExchange::kRecordBytes - host::SharedMemoryExchange::kAlignedAt;
  static constexpr std::size_t kShortChunkBytes = kChunkBytes / 4;

  /// The group must have more than one rank.
  CollectiveContext(Group& group, const Signature& signature, Caller& caller);
  CollectiveContext(const CollectiveContext&) = delete;
  CollectiveContext& operator=(const CollectiveContext&) = delete;
  ~CollectiveContext() {
    if (exposure_) exposure_->cut_short = true;
    if (choice_) note_time();
  }

  [[nodiscard]] std::size_t rank() const noexcept { return rank_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] Collective& collective() noexcept { return collective_; }

  /// Tries the direct way, with the same result on all ranks. If true, `operands` has the address
  /// of every rank's operand: do the work, then call `end_direct()`. If false, stage the data.
  [[nodiscard]] bool begin_direct(const Operand& operand, Exposed exposed,
                                  Addresses<std::byte>& operands);
  void end_direct();

  /// Chooses the way for a call that does not go direct, and starts timing it. `nbytes` is the size
  /// of its largest operand. If ranks may give different sizes, they must choose again after their
  /// first round, with one that they agree on.
  void choose(Algorithm algorithm, std::size_t nbytes);

  [[nodiscard]] host::Way way() const noexcept { return choice_.way; }
  /// The most that a round should stage, in that way.
  [[nodiscard]] std::size_t chunk_bytes() const noexcept {
    return way().short_chunks ? kShortChunkBytes : kChunkBytes;
  }
  [[nodiscard]] bool would_pull() const noexcept {
    return way().pulled && exchange_.staging().may_pull;
  }

  /// Tries to fill each of `outputs` but this rank's own from that rank's piece of `inputs` for
  /// this one. The result is the same on all ranks. If false, stage the data.
  [[nodiscard]] bool pull(const Pieces& outputs, const Pieces& inputs);

  /// Runs a round that carries the `nbytes` which `fill(chunk)` writes. `fill` may run twice in a
  /// call's first round. It may overwrite what the peers staged before.
  template <class Fill>
  void stage(std::size_t nbytes, Readers readers, const Fill& fill) {
    // A peer that tried the direct way sent no chunk, so all ranks then repeat the round.
    do {
      const ChunkHeader header = place_chunk(nbytes, readers);
      fill(chunk_for(header));
      send_chunk(header, nbytes);
    } while (any_exposed());
    note_chunk_headers();
  }

  /// What `rank` staged in the last round.
  [[nodiscard]] const std::byte* staged(std::size_t rank) const;

 private:
  /// The start of each record. It arrives in the same cache line as the round's stamp.
  struct Header {
    Exposed exposed = Exposed::none;
    /// Whether this rank still has the segments of the exchange's `last_mapped()`.
    bool segments_mapped = false;
    /// The allocation's serial, which is 0 unless the heap is collective.
    std::array<std::byte, 6> serial{};
    /// This locates the operand's first byte, rather than its block's.
    host::Location location{};
  };
  static_assert(Collective::kHeaderBytes + sizeof(Header) ==
                host::SharedMemoryExchange::kAlignedAt);

  /// Takes the Header's place in a round that stages.
  struct ChunkHeader {
    Exposed exposed = Exposed::none;
    /// Whether the chunk lies in the peer's cell of the round before, rather than in this record.
    bool borrowed = false;
    /// Whether the peer may put its next chunk where this one is.
    bool lent = false;
    /// From this rank to the next.
    host::Distance distance{};
    std::array<std::byte, 12> unused{};
    /// Where the chunk begins in the rest of the record.
    std::uint64_t at = 0;
    /// This rank's time in the last timed call, or zero, and its clock at the end of that call.
    Clock::rep last_took = 0;
    Clock::rep last_ended = 0;
  };
  static_assert(sizeof(ChunkHeader) == sizeof(Header));

  [[nodiscard]] std::byte* next_chunk() const noexcept {
    return exchange_.next_record().data() + host::SharedMemoryExchange::kAlignedAt;
  }

  void round(const Header& header) { records_ = collective_.round(bytes_of(header)); }
  [[nodiscard]] ChunkHeader place_chunk(std::size_t nbytes, Readers readers) const noexcept;
  [[nodiscard]] std::byte* chunk_for(const ChunkHeader& header) const noexcept;
  void send_chunk(const ChunkHeader& header, std::size_t nbytes);
  void note_chunk_headers();
  void note_time() noexcept;
  void record_last_call();
  [[nodiscard]] bool any_exposed() const;
  [[nodiscard]] std::optional<Header> expose(const Operand& operand, Exposed exposed);
  [[nodiscard]] std::size_t count_unmapped() const noexcept;
  void hold_peer_operands(Addresses<std::byte>& operands);
  [[nodiscard]] bool map_new_segments(std::size_t nbytes, Addresses<std::byte>& operands);

  Collective collective_;
  host::SharedMemoryExchange& exchange_;
  const std::size_t rank_;
  const std::size_t size_;
  Records records_;
  std::vector<host::Hold> holds_;
  std::shared_ptr<Exposure> exposure_;  // Set while peers may work on this rank's operand.
  host::Tuners::Choice choice_;
  // The start of the timing, put off by the wait for the other ranks to reach the call.
  Clock::time_point started_{};
  bool has_staged_ = false;
};

}  // namespace symmem::collectives

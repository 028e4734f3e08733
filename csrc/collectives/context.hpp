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

/// The rounds of one collective in a group on one host. An algorithm moves its data in one of these
/// ways, and tries them in this order:
///
///  * Direct. Every rank's operand is symmetric. Each rank holds its peers' blocks, works straight
///    on them, drops the holds and runs a closing round. The operands need not be counterparts, and
///    no rendezvous is used or made. If the call fails on one rank while another is still at work,
///    that one's hold keeps the block pending.
///  * Pulled. The kernel copies large pieces out of the peers' ordinary memory, where it allows
///    that. One copy takes it longer than a staged copy in and out that overlap, so this is for
///    calls in which all ranks are busy at once.
///  * Staged. The data is copied through the exchange's cells, one chunk a round. The first chunk
///    travels in the round that compares the calls, so a small collective takes one round.
class CollectiveContext {
 public:
  /// The most that one round can stage.
  static constexpr std::size_t kChunkBytes =
      host::SharedMemoryExchange::kRecordBytes - host::SharedMemoryExchange::kAlignedAt;

  /// The group must have more than one rank.
  CollectiveContext(Group& group, const Signature& signature, Caller& caller);
  CollectiveContext(const CollectiveContext&) = delete;
  CollectiveContext& operator=(const CollectiveContext&) = delete;
  ~CollectiveContext() {
    if (exposure_) exposure_->cut_short = true;
  }

  [[nodiscard]] std::size_t rank() const noexcept { return rank_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] Collective& collective() noexcept { return collective_; }

  /// Tries the direct way, with the same result on all ranks. If true, `operands` has the address
  /// of every rank's operand: do the work, then call `end_direct()`. If false, stage the data.
  [[nodiscard]] bool begin_direct(const Operand& operand, Exposed exposed,
                                  Addresses<std::byte>& operands);
  void end_direct();

  /// Whether it is worth trying to pull pieces of this size. It is the same on all ranks.
  [[nodiscard]] bool would_pull(std::size_t piece) const noexcept {
    return piece >= kChunkBytes && exchange_.may_pull();
  }

  /// Tries to fill each of `outputs` but this rank's own from that rank's piece of `inputs` for
  /// this one. The result is the same on all ranks. If false, stage the data.
  [[nodiscard]] bool pull(const Pieces& outputs, const Pieces& inputs);

  /// Runs a round that carries the `nbytes` which `fill(chunk)` writes. `fill` may run twice.
  template <class Fill>
  void stage(std::size_t nbytes, const Fill& fill) {
    // A peer that tried the direct way sent no chunk, so all ranks then repeat the round.
    do {
      fill(next_chunk());
      round({}, nbytes);
    } while (any_exposed());
  }

  /// What `rank` staged in the last round.
  [[nodiscard]] const std::byte* staged(std::size_t rank) const noexcept {
    return records_[rank].data() + sizeof(Header);
  }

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

  [[nodiscard]] std::byte* next_chunk() const noexcept {
    return exchange_.next_record().data() + host::SharedMemoryExchange::kAlignedAt;
  }

  void round(const Header& header, std::size_t chunk_bytes) {
    records_ = collective_.round(bytes_of(header), {next_chunk(), chunk_bytes});
  }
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
};

}  // namespace symmem::collectives

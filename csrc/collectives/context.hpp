// The two ways in which a CPU collective's data reaches its peers.
#pragma once

#include "core/heap.hpp"
#include "host/exchange.hpp"

namespace symmem::collectives {

/// Contiguous memory that a collective reads or writes.
struct Operand {
  std::byte* data = nullptr;
  std::size_t nbytes = 0;
  Lease lease{};  ///< Held if it lies in this rank's symmetric CPU memory.
};

inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t nbytes) {
  if (nbytes != 0 && to != from) std::memcpy(to, from, nbytes);
}

/// One address for each rank of a group on one host.
template <class Byte>
using Addresses = std::array<Byte*, host::HolderTable::kSlots>;

/// The rounds of one collective in a group on one host.
///
/// Direct: if every rank offers a symmetric operand and those are counterparts, ranks work straight
/// on each other's memory, between two rounds. Staged: otherwise data goes through the
/// SharedMemoryExchange's cells, a chunk a round, and the first chunk rides with the comparison of
/// the calls.
class CollectiveContext {
 public:
  /// The most that one round can stage.
  static constexpr std::size_t kChunkBytes =
      host::SharedMemoryExchange::kRecordBytes - host::SharedMemoryExchange::kAlignedAt;

  /// For groups of more than one rank.
  CollectiveContext(const std::shared_ptr<Group>& group, const Signature& signature,
                    Caller& caller);

  [[nodiscard]] std::size_t rank() const noexcept { return rank_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] Collective& collective() noexcept { return collective_; }

  /// Offers `operand`, if it is symmetric; `role` must be equal on all ranks. If all agree, fills
  /// in every rank's operand and returns true; then call `finish()` after the work.
  [[nodiscard]] bool go_direct(const Operand& operand, std::uint8_t role,
                               Addresses<std::byte>& operands);
  void finish() { round(0); }

  /// Runs a round for which `fill(chunk)` has written `nbytes`. It may be called twice.
  template <class Fill>
  void stage(std::size_t nbytes, const Fill& fill) {
    // A rank that offered to go direct had no chunk in the first round, so that is done again.
    do {
      fill(next_record());
    } while (!round(nbytes));
  }

  /// What `rank` staged in the last round.
  [[nodiscard]] const std::byte* staged(std::size_t rank) const noexcept {
    return records_[rank].data() + sizeof(Offer);
  }

 private:
  struct Offer {
    std::uint32_t role = 0;        ///< 0 for no offer.
    std::uint32_t birth = 0;       ///< Before a rendezvous: a hash of the allocation's id and site.
    std::uint64_t rendezvous = 0;  ///< Its serial, or 0 if there has been none.
    std::uint64_t offset = 0;      ///< Of the operand in its allocation.
    std::uint64_t terms = 0;       ///< Of the allocation.
    std::uint64_t unused = 0;      ///< So that staged data begins on a cache line.
  };
  static_assert(Collective::kHeaderBytes + sizeof(Offer) == host::SharedMemoryExchange::kAlignedAt);

  [[nodiscard]] std::byte* next_record() const noexcept {
    return exchange_.next_record().data() + host::SharedMemoryExchange::kAlignedAt;
  }

  /// False if any rank made an offer in it.
  bool round(std::size_t nbytes, const Offer& offer);
  bool round(std::size_t nbytes) { return round(nbytes, Offer{}); }

  const std::shared_ptr<Group>& group_;
  Collective collective_;
  host::SharedMemoryExchange& exchange_;
  const std::size_t rank_;
  const std::size_t size_;
  Records records_;
};

}  // namespace symmem::collectives

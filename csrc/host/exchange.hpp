// The Exchange of a group whose ranks are all on one host.
#pragma once

#include <optional>
#include <vector>

#include "core/exchange.hpp"
#include "host/endpoint.hpp"
#include "host/tuner.hpp"

namespace symmem::host {

/// A shared file with two cells for each rank, used in alternate rounds. A rank writes its record
/// into its cell, stamps it with the round's number, and waits for the others' stamps. No rank can
/// get two rounds ahead of another, so peers read a record where it lies, without a copy. The cells
/// are large enough to be the workspace through which collectives stage ordinary tensors.
///
/// A rank that gives up on a late one writes an Abort into the late rank's stamp. It does so by
/// compare-and-swap, as the late rank does when it arrives, so exactly one of the two succeeds.
/// That is why a round completes for all ranks or for none.
class SharedMemoryExchange final : public Exchange {
 public:
  /// The longest record that fits one cell. Longer ones take several steps and a copy.
  static constexpr std::size_t kRecordBytes = (std::size_t{256} << 10U) + 48;
  /// The first 48 bytes of a record share the stamp's cache line, and the rest is aligned.
  static constexpr std::size_t kAlignedAt = 48;
  /// Each rank's share of the file, for one exchange.
  static constexpr std::size_t kBytesPerRank = (2 * (kRecordBytes + 16)) + sizeof(Beacon);

  /// Creates a group's workspace, with room for this many independent exchanges.
  static SharedFile create_file(std::size_t ranks, std::size_t exchanges = 1);

  /// `peers` is in rank order, with null in this rank's own place. `index` chooses one of the
  /// file's exchanges.
  SharedMemoryExchange(std::shared_ptr<Endpoint> endpoint, std::vector<std::shared_ptr<Peer>> peers,
                       const SharedFile& file, std::size_t index = 0);
  ~SharedMemoryExchange() override;

  /// A part that already lies where it belongs in `next_record()` is not copied.
  Records all_gather(Parts record, Caller& caller) override;
  void abandon(ErrorKind why) noexcept override;
  void check_peers() const override;
  [[nodiscard]] bool peers_are_ready() override;

  /// Makes errors name ranks by their numbers in a larger group, of which this is one host.
  void number_ranks_from(int first) noexcept { first_rank_ = first; }

  /// Where this rank's next record goes, for a caller that would compute it in place.
  [[nodiscard]] std::span<std::byte, kRecordBytes> next_record() const noexcept;

  /// The rounds so far. The count may wrap.
  [[nodiscard]] std::uint32_t rounds() const noexcept { return round_; }

  /// The cell of `rank` for the last round, or for the round that is `earlier` before that.
  [[nodiscard]] std::span<std::byte, kRecordBytes> record_of(
      std::size_t rank, std::uint32_t earlier = 0) const noexcept;

  [[nodiscard]] const std::shared_ptr<const LocalRanks>& local_ranks() const noexcept {
    return local_ranks_;
  }

  /// What a collective last mapped of its operands. The group's lock guards it.
  struct LastMapped {
    /// The heap segment in which each rank's operand lay. All ranks have the same list.
    std::vector<std::uint64_t> segments;
    /// The sum of `Peer::unmapped()` at that time. Empty unless this rank did map them all.
    std::optional<std::size_t> unmapped;
  };
  [[nodiscard]] LastMapped& last_mapped() noexcept { return last_mapped_; }

  [[nodiscard]] Beacon& beacon(std::size_t rank) const noexcept;

  /// What collectives have learnt about staging in this group. The group's lock guards it.
  struct Staging {
    /// These are in the same state on all ranks.
    Tuners tuners;
    Distance distance = Distance::near;
    /// This follows the beacon of the next rank.
    Rangefinder rangefinder;
    /// The last timed call and this rank's time in it, which is zero once the peers have heard it.
    Tuners::Choice last_choice;
    Clock::duration last_took{};
    Clock::time_point last_ended{};
    /// False once the kernel has refused a rank's read of ForeignMemory.
    bool may_pull = true;
    /// In a group of two, the last round in which the peer lent this rank its cell.
    std::optional<std::uint32_t> lent_in{};
  };
  [[nodiscard]] Staging& staging() noexcept { return staging_; }

 private:
  struct Cell;
  struct Abort;

  [[nodiscard]] Cell& cell(std::size_t rank, std::uint32_t round) const noexcept;
  void step(std::size_t length, Caller& caller);
  void await(std::size_t rank, Caller& caller);
  Records gather_long(Parts record, Caller& caller);
  bool exclude(std::size_t rank, Abort abort) noexcept;
  void ring_all() const noexcept;
  [[noreturn]] void fail(Abort abort, const Caller* timed_out) const;

  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<const LocalRanks> local_ranks_;
  std::span<const std::shared_ptr<Peer>> peers_;  // This is a view of local_ranks_->peers.
  std::size_t rank_;
  int first_rank_ = 0;
  MappedRange mapped_;
  std::uint32_t round_ = 0;  // It may wrap: only equality is tested.
  std::array<std::uint32_t, 2> own_stamps_{};
  std::atomic<bool> abandoned_{false};  // Sequentially consistent, to pair with the Doorbell.
  LastMapped last_mapped_;
  Staging staging_;
  std::vector<Bytes> records_;
  std::vector<std::vector<std::byte>> long_records_;
};

}  // namespace symmem::host

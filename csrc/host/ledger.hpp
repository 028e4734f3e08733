// Who still holds each shared block of one process's heap, in memory that all its peers map.
//
// Every process that shares with the owner has a seat; the owner has seat 0. A shared block has an
// entry, whose `holders` word has a bit for each seat that may still touch it. The rules:
//
//  * A bit is set only while the owner's is, so a word without the owner's bit only shrinks.
//  * A peer that finds itself the last holder returns the pages first and clears its bit after.
//    So 0 means that the owner may reuse the range, and a peer that dies half-way leaves its bit.
//  * While the owner lives, only the owner clears a dead peer's bit. Two helpers could otherwise
//    both return the pages, the slower one under the range's next tenant.
#pragma once

#include <array>
#include <optional>

#include "host/doorbell.hpp"

namespace symmem::host {

/// Names a process's heap for as long as it exists. Random, and never 0.
using NodeId = std::uint64_t;
using Seat = unsigned;
using Seats = std::uint64_t;

constexpr Seats bit(Seat seat) noexcept { return Seats{1} << seat; }

/// A heap's file, with the ledger at its start mapped. The same class serves owner and peers.
class Ledger {
 public:
  static constexpr Seat kOwner = 0;
  static constexpr Seat kSeats = 64;
  static constexpr std::uint32_t kEntries = 1U << 20U;
  /// Where blocks may begin. A multiple of every page size.
  static constexpr std::size_t kBytes = (std::size_t{32} * kEntries) + (std::size_t{1} << 16U);

  explicit Ledger(SharedFile file);

  [[nodiscard]] const SharedFile& file() const noexcept { return file_; }
  [[nodiscard]] Doorbell& doorbell() const noexcept { return shared_->doorbell; }
  [[nodiscard]] NodeId seated(Seat seat) const noexcept { return shared_->seats[seat].load(); }
  [[nodiscard]] std::optional<Seat> seat_of(NodeId node) const noexcept;
  [[nodiscard]] Seats holders(std::uint32_t entry) const noexcept {
    return shared_->entries[entry].holders.load();
  }

  // For the owner.
  void set_seat(Seat seat, NodeId node) const noexcept { shared_->seats[seat].store(node); }
  /// Starts an entry, held by the owner alone. With `keep`, the last holder leaves the pages be.
  void open(std::uint32_t entry, std::size_t offset, std::size_t size, bool keep) const noexcept;
  [[nodiscard]] std::uint32_t generation(std::uint32_t entry) const noexcept;
  void release(std::uint32_t entry, bool keep) const noexcept;
  [[nodiscard]] bool pages_returned(std::uint32_t entry) const noexcept;
  [[nodiscard]] bool holds_anything(Seat seat) const noexcept;
  void drop_all(Seat dead) const noexcept;

  // For peers.
  /// False if the owner has released that generation of the entry.
  [[nodiscard]] bool hold(std::uint32_t entry, std::uint32_t generation, Seat seat) const noexcept;
  void drop(std::uint32_t entry, Seat seat) const noexcept;
  /// The owner has died: forgets the `dead` seats, and returns every page that nobody else holds.
  void settle_estate(Seats dead) const;

 private:
  // Sequentially consistent unless noted. What matters: a holder's last use of a block precedes
  // the clearing of its bit, and an entry's other fields are written before `holders` opens it.
  struct Entry {
    std::atomic<Seats> holders;
    std::atomic<std::uint64_t> offset;
    std::atomic<std::uint64_t> size;
    std::atomic<std::uint32_t> generation;
    std::atomic<bool> keep;
    std::atomic<bool> returned;
  };
  struct Shared {
    Doorbell doorbell;
    std::array<std::atomic<NodeId>, kSeats> seats;
    std::atomic<std::uint32_t> entries_used;
    alignas(64) std::array<Entry, kEntries> entries;
  };
  static_assert(sizeof(Shared) <= kBytes && std::atomic<Seats>::is_always_lock_free);

  SharedFile file_;
  Window window_;
  Shared* shared_;
};

}  // namespace symmem::host

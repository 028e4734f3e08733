// Who still holds each shared block of one process's heap, in memory that all its peers map.
//
// Every process that shares with the owner has a slot; the owner has slot 0. A shared block has a
// row, whose `holders` word has a bit for each slot that may still touch it. The rules:
//
//  * A peer can set its bit only while the owner's is set. So once the owner has released the
//    block, bits are only cleared.
//  * A peer that finds itself the last holder returns the pages first and clears its bit after.
//    So 0 means that the owner may reuse the range, and a peer that dies half-way leaves its bit.
//  * While the owner lives, only the owner clears a dead peer's bit. If two survivors did, both
//    might return the pages, and the slower would wipe the range after the owner had reused it.
//  * The owner can revoke a row, after a recovery has left out a peer that may never clear its bit.
//    The block then moves to a new range, and the old range is not used again until the row is 0.
//
// Two more kinds of process can hold a block. The owner has never met them, so they have no slot or
// liveness pipe. Each has a lock on the heap file instead, which the kernel drops when it ends.
//
//  * A forked child. Its parent takes a child slot for it, and sets that slot's bit in each row
//    that the parent holds. The lock is on the byte of the file whose offset is the child slot's
//    number.
//  * A process to which a block was passed on, by a holder other than the owner, has a lock on the
//    block's own bytes.
//
// A hold is only ever made by somebody who has one, and only in the order slot, child slot, passed
// on. So whoever looks in that order and finds none knows that there will be none. Only the owner
// returns the pages after these holders, or a survivor if the owner has died. Once the owner has
// closed its heap nothing is used again, so a child that lets go last may too.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "host/doorbell.hpp"
#include "host/ticket_lock.hpp"

namespace symmem::host {

/// Names a process's heap for as long as it exists. Random, and never 0.
using EndpointId = std::uint64_t;
using Slot = unsigned;
using SlotMask = std::uint64_t;
using ChildSlot = unsigned;

constexpr SlotMask bit(Slot slot) noexcept { return SlotMask{1} << slot; }

/// A heap's file, with the holder table at its start mapped. The same class serves owner and peers.
class HolderTable {
 public:
  static constexpr Slot kOwner = 0;
  static constexpr Slot kSlots = 64;
  static constexpr std::uint32_t kRows = 1U << 20U;
  static constexpr ChildSlot kChildSlots = 256;
  /// Children that find no free slot share this one, and hold their blocks until all have ended.
  static constexpr ChildSlot kSharedChildSlot = kChildSlots - 1;
  /// The room for the table, after which blocks begin. It is a multiple of every page size.
  static constexpr std::size_t kBytes = (std::size_t{64} * kRows) + (std::size_t{1} << 16U);

  explicit HolderTable(SharedFile file);

  [[nodiscard]] const SharedFile& file() const noexcept { return file_; }
  [[nodiscard]] Doorbell& doorbell() const noexcept { return shared_->doorbell; }
  [[nodiscard]] TicketLock& ticket_lock() const noexcept { return shared_->ticket_lock; }
  [[nodiscard]] EndpointId occupant(Slot slot) const noexcept {
    return shared_->slots[slot].load();
  }
  [[nodiscard]] std::optional<Slot> slot_of(EndpointId endpoint) const noexcept;
  [[nodiscard]] SlotMask holders(std::uint32_t row) const noexcept {
    return shared_->rows[row].holders.load();
  }

  /// Whether no process of any kind holds the row's block, apart from those in `ignored`.
  [[nodiscard]] bool unheld(std::uint32_t row, SlotMask ignored = 0) const noexcept {
    return (holders(row) & ~ignored) == 0 && !held_without_a_slot(row);
  }
  /// The process ids of the forked children that hold the row's block.
  [[nodiscard]] std::vector<int> children(std::uint32_t row) const;
  [[nodiscard]] bool passed_on(std::uint32_t row) const noexcept;

  [[nodiscard]] bool revoked(std::uint32_t row) const noexcept {
    return shared_->rows[row].revoked;
  }

  /// This count rises whenever the owner gives up a segment, which peers should then unmap too.
  [[nodiscard]] std::uint32_t segments_retired() const noexcept {
    return shared_->segments_retired;
  }

  /// How the owner's program has ended. It stays `unknown` if the process is killed.
  enum class Exit : std::uint8_t { unknown, finished, raised };
  [[nodiscard]] Exit exit() const noexcept { return shared_->exit.load(); }

  // Only the owner calls these.
  void set_exit(Exit exit) const noexcept { shared_->exit.store(exit); }
  void set_closed() const noexcept { shared_->closed = true; }
  void set_segments_retired(std::uint32_t count) const noexcept {
    shared_->segments_retired = count;
  }
  void set_occupant(Slot slot, EndpointId endpoint) const noexcept {
    shared_->slots[slot].store(endpoint);
  }
  /// Starts a row that only the owner holds, and returns its generation. With `keep`, the last
  /// holder does not return the pages.
  [[nodiscard]] std::uint32_t open(std::uint32_t row, std::size_t offset, std::size_t size,
                                   bool keep) const noexcept;
  void release(std::uint32_t row, bool keep) const noexcept;
  /// Returns a new generation. A peer that sets its bit too late for a later `holders` to see it
  /// finds that its own is out of date.
  [[nodiscard]] std::uint32_t renew(std::uint32_t row) const noexcept {
    return ++shared_->rows[row].generation;
  }
  void revoke(std::uint32_t row) const noexcept { shared_->rows[row].revoked = true; }
  [[nodiscard]] bool pages_returned(std::uint32_t row) const noexcept;
  [[nodiscard]] bool holds_anything(Slot slot) const noexcept;
  void drop_all(Slot dead) const noexcept;

  // Peers call these.
  /// Sets `slot`'s bit. Returns false if the owner has released that generation of the row.
  [[nodiscard]] bool hold(std::uint32_t row, std::uint32_t generation, Slot slot) const noexcept;
  /// Clears `slot`'s bit. The last holder first returns the pages, unless they are to be kept.
  void drop(std::uint32_t row, Slot slot) const noexcept;
  /// The owner has died: forgets the `dead` slots, and returns every page that nobody else holds.
  void return_pages_of_dead_owner(SlotMask dead) const;

  // These serve forked children, and processes that pass a block on.
  /// Locks a child slot through `description`, which is from `file().reopen()`.
  [[nodiscard]] ChildSlot take_child_slot(const SharedFile& description) const;
  void set_process_id(ChildSlot child_slot, int process_id) const noexcept {
    shared_->process_ids[child_slot] = process_id;
  }
  void hold_for_child(std::uint32_t row, ChildSlot child_slot) const noexcept;
  void drop_inherited(std::uint32_t row, ChildSlot child_slot) const noexcept;
  void note_passing_on() const noexcept { shared_->ever_passed_on = true; }
  /// Drops the holds of children that have ended. Returns whether any child slot had been taken.
  bool vacate_child_slots() const noexcept;  // NOLINT(*-nodiscard)

 private:
  /// A bit for each child slot.
  struct ChildSlots {
    std::array<std::atomic<std::uint64_t>, kChildSlots / 64> words;

    [[nodiscard]] bool has(ChildSlot child_slot) const noexcept {
      return (words[child_slot / 64] & bit(child_slot % 64)) != 0;
    }
    [[nodiscard]] bool any() const noexcept {
      return std::ranges::any_of(words, [](const auto& word) { return word != 0; });
    }
    void add(ChildSlot child_slot) noexcept { words[child_slot / 64] |= bit(child_slot % 64); }
    void remove(ChildSlot child_slot) noexcept { words[child_slot / 64] &= ~bit(child_slot % 64); }
  };

  [[nodiscard]] bool held_without_a_slot(std::uint32_t row) const noexcept;
  void vacate(ChildSlot locked) const noexcept;

  // Sequentially consistent unless noted. Two orders matter. A holder's last access to a block
  // comes before it clears its bit, so the next tenant is safe. A row's other fields are written
  // before `holders` is set, so a peer that gets a hold sees them.
  struct Row {
    std::atomic<SlotMask> holders;
    std::atomic<std::uint64_t> offset;
    std::atomic<std::uint64_t> size;
    std::atomic<std::uint32_t> generation;
    std::atomic<bool> keep;
    std::atomic<bool> returned;
    std::atomic<bool> revoked;
    ChildSlots children;
  };
  struct Layout {
    Doorbell doorbell;
    TicketLock ticket_lock;
    std::array<std::atomic<EndpointId>, kSlots> slots;
    std::atomic<std::uint32_t> rows_used;
    std::atomic<std::uint32_t> segments_retired;
    std::atomic<Exit> exit;
    std::atomic<bool> closed;
    std::atomic<bool> ever_passed_on;  // While false, `passed_on` needs no system call.
    // This count rises before any bit of a row's `children` is cleared. Those bits cannot be read
    // at one instant, so without it a reader could miss both a child that lets go and the
    // grandchild that it has just forked.
    alignas(64) std::atomic<std::uint64_t> drops_by_children;
    ChildSlots taken;
    std::array<std::atomic<int>, kChildSlots> process_ids;
    alignas(64) std::array<Row, kRows> rows;
  };
  static_assert(sizeof(Layout) <= kBytes && std::atomic<SlotMask>::is_always_lock_free);

  SharedFile file_;
  MappedRange mapped_;
  Layout* shared_;
};

}  // namespace symmem::host

#include "host/ledger.hpp"

#include <map>

namespace symmem::host {

Ledger::Ledger(SharedFile file)
    : file_(std::move(file)),
      window_(file_, 0, kBytes),
      shared_(reinterpret_cast<Shared*>(window_.base())) {}

std::optional<Seat> Ledger::seat_of(NodeId node) const noexcept {
  for (Seat seat = 0; seat < kSeats; ++seat) {
    if (seated(seat) == node) return seat;
  }
  return std::nullopt;
}

void Ledger::open(std::uint32_t entry, std::size_t offset, std::size_t size,
                  bool keep) const noexcept {
  if (entry >= shared_->entries_used) shared_->entries_used = entry + 1;
  Entry& opened = shared_->entries[entry];
  // Relaxed: the store to `holders` publishes them.
  opened.offset.store(offset, std::memory_order_relaxed);
  opened.size.store(size, std::memory_order_relaxed);
  opened.returned.store(false, std::memory_order_relaxed);
  opened.keep.store(keep, std::memory_order_relaxed);
  ++opened.generation;
  opened.holders = bit(kOwner);
}

std::uint32_t Ledger::generation(std::uint32_t entry) const noexcept {
  return shared_->entries[entry].generation;
}

void Ledger::release(std::uint32_t entry, bool keep) const noexcept {
  shared_->entries[entry].keep = keep;
  shared_->entries[entry].holders &= ~bit(kOwner);
}

bool Ledger::pages_returned(std::uint32_t entry) const noexcept {
  return shared_->entries[entry].returned;
}

bool Ledger::holds_anything(Seat seat) const noexcept {
  for (std::uint32_t entry = 0; entry < shared_->entries_used; ++entry) {
    if ((holders(entry) & bit(seat)) != 0) return true;
  }
  return false;
}

void Ledger::drop_all(Seat dead) const noexcept {
  for (std::uint32_t entry = 0; entry < shared_->entries_used; ++entry) {
    if ((holders(entry) & bit(dead)) != 0) drop(entry, dead);
  }
}

bool Ledger::hold(std::uint32_t entry, std::uint32_t generation, Seat seat) const noexcept {
  Entry& held = shared_->entries[entry];
  // A guess, not a read: right or wrong, the swap fetches the cache line once instead of twice.
  Seats holders = bit(kOwner);
  do {
    if ((holders & bit(kOwner)) == 0) return false;
  } while (!held.holders.compare_exchange_weak(holders, holders | bit(seat)));
  if (held.generation == generation) return true;
  // The owner gave up on the rendezvous long ago, and this is the entry's next tenant.
  if ((holders & bit(seat)) == 0) drop(entry, seat);
  return false;
}

void Ledger::drop(std::uint32_t entry, Seat seat) const noexcept {
  Entry& held = shared_->entries[entry];
  Seats holders = bit(kOwner) | bit(seat);  // A guess, as in hold().
  while (holders != bit(seat)) {
    if ((holders & bit(seat)) == 0) return;
    if (held.holders.compare_exchange_weak(holders, holders & ~bit(seat))) return;
  }
  if (!held.keep) {
    file_.discard(held.offset, held.size);
    held.returned = true;
  }
  held.holders = 0;
}

void Ledger::settle_estate(Seats dead) const {
  // Nothing here will be reused, so it does no harm if several survivors do this at once.
  std::map<std::size_t, std::size_t> still_held;
  for (std::uint32_t index = 0; index < shared_->entries_used; ++index) {
    Entry& entry = shared_->entries[index];
    entry.keep = false;
    const Seats living = entry.holders &= ~(dead | bit(kOwner));
    if (living != 0) still_held[entry.offset] = entry.size;
  }
  still_held[file_.size()] = 0;
  std::size_t begin = kBytes;
  for (const auto& [offset, size] : still_held) {
    if (offset > begin) file_.discard(begin, offset - begin);
    begin = offset + size;
  }
}

}  // namespace symmem::host

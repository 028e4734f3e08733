#include "host/holder_table.hpp"

#include <map>

namespace symmem::host {

HolderTable::HolderTable(SharedFile file)
    : file_(std::move(file)),
      mapped_(file_, 0, kBytes),
      shared_(reinterpret_cast<Shared*>(mapped_.base())) {}

std::optional<Slot> HolderTable::slot_of(EndpointId endpoint) const noexcept {
  for (Slot slot = 0; slot < kSlots; ++slot) {
    if (occupant(slot) == endpoint) return slot;
  }
  return std::nullopt;
}

std::uint32_t HolderTable::open(std::uint32_t row, std::size_t offset, std::size_t size,
                                bool keep) const noexcept {
  if (row >= shared_->rows_used) shared_->rows_used = row + 1;
  Row& opened = shared_->rows[row];
  // Relaxed: the store to `holders` publishes them.
  opened.offset.store(offset, std::memory_order_relaxed);
  opened.size.store(size, std::memory_order_relaxed);
  opened.returned.store(false, std::memory_order_relaxed);
  opened.keep.store(keep, std::memory_order_relaxed);
  const std::uint32_t generation = ++opened.generation;
  opened.holders = bit(kOwner);
  return generation;
}

void HolderTable::release(std::uint32_t row, bool keep) const noexcept {
  shared_->rows[row].keep = keep;
  shared_->rows[row].holders &= ~bit(kOwner);
}

bool HolderTable::pages_returned(std::uint32_t row) const noexcept {
  return shared_->rows[row].returned;
}

bool HolderTable::holds_anything(Slot slot) const noexcept {
  for (std::uint32_t row = 0; row < shared_->rows_used; ++row) {
    if ((holders(row) & bit(slot)) != 0) return true;
  }
  return false;
}

void HolderTable::drop_all(Slot dead) const noexcept {
  for (std::uint32_t row = 0; row < shared_->rows_used; ++row) {
    if ((holders(row) & bit(dead)) != 0) drop(row, dead);
  }
}

bool HolderTable::hold(std::uint32_t row, std::uint32_t generation, Slot slot) const noexcept {
  Row& held = shared_->rows[row];
  // Start from the likely value instead of loading it. A load and then a swap would fetch the cache
  // line twice, once to read and once to write; a failed swap returns the true value anyway.
  SlotMask holders = bit(kOwner);
  do {
    if ((holders & bit(kOwner)) == 0) return false;
  } while (!held.holders.compare_exchange_weak(holders, holders | bit(slot)));
  if (held.generation == generation) return true;
  // The owner released the block that the key was for, and has reused the row. Undo the hold.
  if ((holders & bit(slot)) == 0) drop(row, slot);
  return false;
}

void HolderTable::drop(std::uint32_t row, Slot slot) const noexcept {
  Row& held = shared_->rows[row];
  SlotMask holders = bit(kOwner) | bit(slot);  // The likely value, as in hold().
  while (holders != bit(slot)) {
    if ((holders & bit(slot)) == 0) return;
    if (held.holders.compare_exchange_weak(holders, holders & ~bit(slot))) return;
  }
  if (!held.keep) {
    file_.discard(held.offset, held.size);
    held.returned = true;
  }
  held.holders = 0;
}

void HolderTable::return_pages_of_dead_owner(SlotMask dead) const {
  // Nothing here will be reused, so it does no harm if several survivors do this at once.
  std::map<std::size_t, std::size_t> still_held;
  for (std::uint32_t index = 0; index < shared_->rows_used; ++index) {
    Row& row = shared_->rows[index];
    row.keep = false;
    const SlotMask living = row.holders &= ~(dead | bit(kOwner));
    if (living != 0) still_held[row.offset] = row.size;
  }
  still_held[file_.size()] = 0;
  std::size_t begin = kBytes;
  for (const auto& [offset, size] : still_held) {
    if (offset > begin) file_.discard(begin, offset - begin);
    begin = offset + size;
  }
}

}  // namespace symmem::host

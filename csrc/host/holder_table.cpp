#include "host/holder_table.hpp"

#include <map>
#include <thread>

#include "core/error.hpp"

namespace symmem::host {

HolderTable::HolderTable(SharedFile file)
    : file_(std::move(file)),
      mapped_(file_, 0, kBytes),
      shared_(reinterpret_cast<Layout*>(mapped_.base())) {}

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
  // Relaxed: the store to `holders` below publishes these fields.
  opened.offset.store(offset, std::memory_order_relaxed);
  opened.size.store(size, std::memory_order_relaxed);
  opened.returned.store(false, std::memory_order_relaxed);
  opened.revoked.store(false, std::memory_order_relaxed);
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
  if (!held.keep && !held_without_a_slot(row)) {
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
    if (living == 0 && !held_without_a_slot(index)) continue;
    // A row that is no longer in use may overlap a later block, and seem to be passed on with it.
    std::size_t& size = still_held[row.offset];
    size = std::max<std::size_t>(size, row.size);
  }
  still_held[file_.size()] = 0;
  std::size_t begin = kBytes;
  for (const auto& [offset, size] : still_held) {
    if (offset > begin) file_.discard(begin, offset - begin);
    begin = std::max(begin, offset + size);
  }
}

bool HolderTable::held_without_a_slot(std::uint32_t row) const noexcept {
  for (std::uint64_t drops = shared_->drops_by_children; !shared_->rows[row].children.any();) {
    const std::uint64_t earlier = std::exchange(drops, shared_->drops_by_children.load());
    if (earlier == drops) return passed_on(row);
  }
  return true;
}

std::vector<int> HolderTable::children(std::uint32_t row) const {
  const ChildSlots& child_slots = shared_->rows[row].children;
  std::vector<int> ids;
  for (std::uint64_t drops = shared_->drops_by_children;;) {
    const bool any = child_slots.any();
    for (ChildSlot child_slot = 0; any && child_slot < kChildSlots; ++child_slot) {
      if (child_slots.has(child_slot)) ids.push_back(shared_->process_ids[child_slot]);
    }
    const std::uint64_t earlier = std::exchange(drops, shared_->drops_by_children.load());
    if (!ids.empty() || earlier == drops) return ids;
  }
}

bool HolderTable::passed_on(std::uint32_t row) const noexcept {
  return shared_->ever_passed_on &&
         file_.locked(shared_->rows[row].offset, shared_->rows[row].size);
}

ChildSlot HolderTable::take_child_slot(const SharedFile& description) const {
  using enum SharedFile::Lock;
  ChildSlot child_slot = 0;
  while (child_slot < kChildSlots && !description.try_lock(exclusive, child_slot, 1)) ++child_slot;
  if (child_slot < kChildSlots) vacate(child_slot);
  child_slot = std::min(child_slot, kSharedChildSlot);
  // Only the shared child slot can be in the way here, while another process is vacating it.
  for (int tries = 1; !description.try_lock(shared, child_slot, 1); ++tries) {
    if (tries == 1000) throw Error(ErrorKind::backend_unavailable, "too many children hold them");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  shared_->taken.add(child_slot);
  return child_slot;
}

void HolderTable::hold_for_child(std::uint32_t row, ChildSlot child_slot) const noexcept {
  shared_->rows[row].children.add(child_slot);
}

void HolderTable::drop_inherited(std::uint32_t row, ChildSlot child_slot) const noexcept {
  if (child_slot == kSharedChildSlot) return;
  ++shared_->drops_by_children;
  Row& dropped = shared_->rows[row];
  dropped.children.remove(child_slot);
  if (shared_->closed && unheld(row)) file_.discard(dropped.offset, dropped.size);
}

bool HolderTable::vacate_child_slots() const noexcept {
  if (!shared_->taken.any()) return false;
  try {
    std::optional<SharedFile> own;  // Peers share `file_`, so its locks would not exclude them.
    for (ChildSlot child_slot = 0; child_slot < kChildSlots; ++child_slot) {
      if (!shared_->taken.has(child_slot) || file_.locked(child_slot, 1)) continue;
      if (!own) own.emplace(file_.reopen());
      if (own->try_lock(SharedFile::Lock::exclusive, child_slot, 1)) vacate(child_slot);
    }
  } catch (const std::exception&) {
    return true;  // No descriptor was free. The slots stay taken, so the next call tries again.
  }
  return true;
}

void HolderTable::vacate(ChildSlot locked) const noexcept {
  if (!shared_->taken.has(locked)) return;
  ++shared_->drops_by_children;
  for (std::uint32_t row = 0; row < shared_->rows_used; ++row) {
    if (ChildSlots& child_slots = shared_->rows[row].children; child_slots.has(locked))
      child_slots.remove(locked);
  }
  set_process_id(locked, 0);
  shared_->taken.remove(locked);
}

}  // namespace symmem::host

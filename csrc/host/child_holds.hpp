// What forked children hold in one heap file. holder_table.hpp has the protocol.
#pragma once

#include <memory>

#include "host/holder_table.hpp"

namespace symmem::host {

/// Keeps the slot of the child that is about to be forked, and a child's own. Not thread-safe.
class ChildHolds {
 public:
  explicit ChildHolds(const HolderTable& table) noexcept : table_(table) {}

  /// Gives the coming child a hold. Call it before a fork, for each row that this process holds.
  void hold_for_child(std::uint32_t row) {
    if (!next_) next_ = std::make_unique<Child>(table_, table_.file().reopen());
    table_.hold_for_child(row, next_->child_slot);
  }

  /// Leaves each process with only its own lock, so that the kernel drops it when that one ends.
  void after_fork(bool in_child) noexcept {
    std::unique_ptr<Child> child = std::move(next_);
    if (!in_child) return;
    own_ = std::move(child);
    if (own_) table_.set_process_id(own_->child_slot, process_id());
  }

  /// Drops the hold that this process inherited on a row.
  void drop(std::uint32_t row) const noexcept {
    if (own_) table_.drop_inherited(row, own_->child_slot);
  }

 private:
  struct Child {
    Child(const HolderTable& table, const SharedFile& description)
        : child_slot(table.take_child_slot(description)), lock(description, 0, page_size()) {}

    const ChildSlot child_slot;
    /// A mapping keeps the lock, rather than a descriptor, since a child may close all of those.
    /// It ends exactly when the child's mappings of the blocks do: at exec, or at exit.
    const MappedRange lock;
  };

  const HolderTable& table_;
  std::unique_ptr<Child> next_;
  std::unique_ptr<Child> own_;
};

}  // namespace symmem::host

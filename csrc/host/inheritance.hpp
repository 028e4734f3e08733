// What forked children hold in one heap file. holder_table.hpp has the protocol.
#pragma once

#include <memory>

#include "host/holder_table.hpp"

namespace symmem::host {

/// The seat of the child that is about to be forked; and in a child, its own. Not thread-safe.
class Inheritance {
 public:
  explicit Inheritance(const HolderTable& table) noexcept : table_(table) {}

  /// Before a fork, for each row that this process holds.
  void bequeath(std::uint32_t row) {
    if (!next_) next_ = std::make_unique<Heir>(table_, table_.file().reopen());
    table_.bequeath(row, next_->seat);
  }

  /// Each process is left with its own lock alone, so that the kernel drops it when that one ends.
  void after_fork(bool in_child) noexcept {
    std::unique_ptr<Heir> child = std::move(next_);
    if (!in_child) return;
    own_ = std::move(child);
    if (own_) table_.sign(own_->seat, process_id());
  }

  /// In a child.
  void drop(std::uint32_t row) const noexcept {
    if (own_) table_.drop_inherited(row, own_->seat);
  }

 private:
  struct Heir {
    Heir(const HolderTable& table, const SharedFile& description)
        : seat(table.take_seat(description)), lock(description, 0, page_size()) {}

    const Seat seat;
    /// A mapping keeps the lock, rather than a descriptor, since a child may close all of those.
    /// It ends exactly when the child's mappings of the blocks do: at exec, or at exit.
    const MappedRange lock;
  };

  const HolderTable& table_;
  std::unique_ptr<Heir> next_;
  std::unique_ptr<Heir> own_;
};

}  // namespace symmem::host

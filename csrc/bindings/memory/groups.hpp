// Python's end of a Group.
#pragma once

#include "core/heap.hpp"

namespace symmem::bindings {

/// Closes its group when Python lets go, though allocations may keep the Group object for longer.
class GroupOwner {
 public:
  /// Until the group is closed, `workspace` bytes show as internal in `accountant`.
  explicit GroupOwner(std::shared_ptr<Group> owned, Heap* accountant = nullptr,
                      std::size_t workspace = 0) noexcept;
  GroupOwner(const GroupOwner&) = delete;
  GroupOwner& operator=(const GroupOwner&) = delete;
  ~GroupOwner() { close(); }

  void close() noexcept;

  const std::shared_ptr<Group> group;

 private:
  Heap* accountant_;
  std::ptrdiff_t workspace_;
};

}  // namespace symmem::bindings

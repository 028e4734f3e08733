// Python's end of a Group.
#pragma once

#include "core/heap.hpp"

namespace symmem::bindings {

/// Closes its group when Python lets go, though allocations may keep the Group object for longer.
class GroupOwner {
 public:
  /// Until the group is closed, `workspace` bytes show as internal in `charged_heap`.
  explicit GroupOwner(std::shared_ptr<Group> owned, Heap* charged_heap = nullptr,
                      std::size_t workspace = 0) noexcept;
  GroupOwner(const GroupOwner&) = delete;
  GroupOwner& operator=(const GroupOwner&) = delete;
  ~GroupOwner() { close(); }

  void close() noexcept;

  const std::shared_ptr<Group> group;

 private:
  Heap* charged_heap_;
  std::ptrdiff_t workspace_;
};

}  // namespace symmem::bindings

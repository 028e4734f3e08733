// The native half of symmem.Handle.
#pragma once

#include "bindings/bindings.hpp"
#include "core/heap.hpp"

namespace symmem::bindings {

/// Names an allocation's rendezvous by id, and so keeps nothing alive.
struct Handle {
  Handle(const Lease& lease, const Rendezvous& joined, const Group& group, std::size_t view_offset);

  /// Throws `stale_handle` unless the allocation is active, and the rendezvous is not retired.
  [[nodiscard]] Lease lease() const;
  [[nodiscard]] bool is_valid() const;

  /// The rendezvous is valid for as long as `proof`, which must come from `lease()`.
  [[nodiscard]] const Rendezvous& rendezvous(const Lease& /*proof*/) const noexcept {
    return *rendezvous_;
  }

  /// A rank argument, checked against the group.
  [[nodiscard]] std::size_t to_rank(py::handle value, const char* name) const;

  /// A `timeout_ms` argument; 0 is the configured timeout.
  [[nodiscard]] Seconds to_timeout(py::handle milliseconds) const;

  /// Calls the heap's Mover::multicast, and so needs the GIL.
  [[nodiscard]] void* multicast() const;

  Heap* heap;
  AllocationId id;
  const char* site;
  int rank;
  int world_size;
  std::size_t buffer_size;
  std::size_t pad_size;
  std::size_t offset;
  Seconds timeout;

 private:
  const Rendezvous* rendezvous_;
  std::weak_ptr<const Rendezvous> weak_rendezvous_;
};

}  // namespace symmem::bindings

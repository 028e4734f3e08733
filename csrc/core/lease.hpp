// References to an allocation: a Lease keeps it active, and a Pin keeps it pending.
#pragma once

#include <utility>

#include "core/allocation.hpp"

namespace symmem {

class Heap;

/// Each tensor storage that refers to an allocation holds a Lease, and so does a call that uses it.
/// The end of the last Lease is the release, which is local, runs on any thread and never waits.
class Lease {
 public:
  Lease() noexcept = default;
  Lease(Lease&& other) noexcept
      : heap_(other.heap_),
        allocation_(std::exchange(other.allocation_, nullptr)),
        rendezvous_(std::move(other.rendezvous_)) {}
  Lease& operator=(Lease&& other) noexcept {
    std::swap(heap_, other.heap_);
    std::swap(allocation_, other.allocation_);
    std::swap(rendezvous_, other.rendezvous_);
    return *this;
  }
  ~Lease();

  explicit operator bool() const noexcept { return allocation_ != nullptr; }

  /// Without the heap's mutex, only the allocation's const members and `serial` may be read.
  const Allocation* operator->() const noexcept { return allocation_; }

  [[nodiscard]] std::byte* data() const noexcept { return allocation_->block.base; }
  [[nodiscard]] Heap& heap() const noexcept { return *heap_; }

  /// Keeps the peers' counterparts too, even if a recovery retires their rendezvous.
  void keep(std::shared_ptr<const Rendezvous> joined) noexcept { rendezvous_ = std::move(joined); }

 private:
  friend class Heap;
  Lease(Heap& heap, Allocation& allocation) noexcept : heap_(&heap), allocation_(&allocation) {
    ++allocation.leases;
  }

  Heap* heap_ = nullptr;
  Allocation* allocation_ = nullptr;
  std::shared_ptr<const Rendezvous> rendezvous_;
};

/// Keeps an allocation's contents, but not the allocation active: once released, it stays pending
/// until the Pin ends. That is how a Work keeps a result that its user has dropped, and a CUDA
/// graph its operands.
class Pin {
 public:
  Pin(const Lease& lease, PinRecord record);
  Pin(Pin&& other) noexcept
      : heap_(std::exchange(other.heap_, nullptr)), id_(other.id_), record_(other.record_) {}
  Pin& operator=(Pin&&) = delete;
  ~Pin();

  /// Whether `address` is in the pinned allocation. False once its heap has been closed.
  [[nodiscard]] bool covers(const void* address) const;

 private:
  Heap* heap_;
  AllocationId id_;
  PinRecord record_;
};

}  // namespace symmem

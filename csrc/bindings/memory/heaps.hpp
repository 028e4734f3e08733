// The process's heaps.
#pragma once

#include "bindings/bindings.hpp"
#include "bindings/memory/groups.hpp"
#include "bindings/python/dlpack.hpp"
#include "core/heap.hpp"

namespace symmem::bindings {

struct Gpu;
class Mover;
using MoverRef = std::shared_ptr<const Mover>;

/// A Heap whose tensors appear on a DLPack device. It is never destroyed, so that a tensor's
/// deleter can run at any time, even after static destructors.
class DeviceHeap final : public Heap {
 public:
  static DeviceHeap* create(std::string name, dlpack::Device device);

  /// Every Heap in the process is one of these.
  static DeviceHeap& of(const Lease& lease) noexcept {
    return static_cast<DeviceHeap&>(lease.heap());
  }

  /// A lease on the active allocation, in any heap, whose data includes `address`; or an empty one.
  static Lease find(const void* address);

  /// Tries Heap::place_of in every heap.
  static SymmetricAddress find_place(const void* address, const Group* group);

  /// As `find`, but only in the CPU's heap.
  static Lease find_on_cpu(const void* address) {
    Lease lease = find(address);
    return lease && !of(lease).on_gpu ? std::move(lease) : Lease();
  }

  /// Whether this process is a forked child of one that had a heap.
  static bool any_inherited() noexcept;

  /// Returns null unless a CUDA heap is open. Needs the GIL.
  static std::shared_ptr<const Gpu> running_gpu();

  /// Allocates for the Python thread that calls: together with `world`, if there is one.
  Lease allocate_for_python(AllocationRequest request, const GroupOwner* world);

  const dlpack::Device dlpack_device;
  const bool on_gpu = device_type() != "cpu";
  // The GIL guards these two.
  MoverRef mover;                  ///< Set while the heap is open.
  std::shared_ptr<const Gpu> gpu;  ///< The same object, if it is a CUDA heap.

 private:
  DeviceHeap(std::string name, dlpack::Device device, DeviceHeap* older)
      : Heap(std::move(name)), dlpack_device(device), older_(older) {}

  DeviceHeap* const older_;
  // The list grows under the GIL. Release and acquire publish a new heap to threads without it.
  static inline std::atomic<DeviceHeap*> newest{nullptr};
};

/// The configured timeout of an open heap.
Seconds timeout_of(const Heap& heap);

/// The timeout of a wait that concerns no heap in particular. Needs the GIL.
Seconds default_timeout();

}  // namespace symmem::bindings

// The running NVSHMEM back end, with what it must ask torch. All of it needs the GIL.
#pragma once

#include "bindings/memory/heaps.hpp"
#include "engine/gpu/operation.hpp"

namespace symmem::bindings {

inline nvshmem::Stream to_stream(std::uintptr_t handle) {
  return reinterpret_cast<nvshmem::Stream>(nvshmem::pointer_to(handle));
}

struct Gpu {
  /// Throws unless NVSHMEM is running.
  static std::shared_ptr<const Gpu> running();

  /// This thread's, on the heap's device.
  [[nodiscard]] nvshmem::Stream current_stream() const;

  /// Whether torch has this tensor on the heap's device.
  [[nodiscard]] bool has(py::handle tensor) const;

  /// Throws unless an operand is there. `read` is `tensor` as the engine sees it.
  void check_device(py::handle tensor, const engine::Tensor& read, const char* name) const;

  [[nodiscard]] engine::gpu::Setting setting(const GroupOwner& owner, Caller& caller) const;

  std::shared_ptr<nvshmem::Session> session;
  const DeviceHeap* heap;
  bool early_checks;
  std::function<void()> check_world;  ///< It takes the GIL itself.
  py::object backend;                 ///< The NvshmemBackend of symmem/_backends/nvshmem.
};

void bind_simulated_ranks(py::module_& module);

}  // namespace symmem::bindings

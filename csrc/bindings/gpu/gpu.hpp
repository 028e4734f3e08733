// The running NVSHMEM back end, which is the CUDA heap's Mover. All of it needs the GIL.
#pragma once

#include "bindings/memory/heaps.hpp"
#include "bindings/movers/mover.hpp"
#include "engine/gpu/operation.hpp"

namespace symmem::bindings {

inline nvshmem::Stream to_stream(std::uintptr_t handle) {
  return reinterpret_cast<nvshmem::Stream>(nvshmem::pointer_to(handle));
}

/// This mover's calls queue their work on the current stream.
struct Gpu final : Mover {
  Gpu(std::shared_ptr<nvshmem::Session> of, const DeviceHeap& its_heap, std::function<void()> check,
      py::object its_backend);

  /// Throws unless NVSHMEM is running.
  static std::shared_ptr<const Gpu> running();

  /// Returns this thread's current stream on the heap's device.
  [[nodiscard]] nvshmem::Stream current_stream() const;

  /// Whether torch has this tensor on the heap's device.
  [[nodiscard]] bool has(py::handle tensor) const;

  [[nodiscard]] engine::gpu::StreamContext context(const GroupOwner& owner, Caller& caller) const;

  void check_operand(py::handle tensor, const PlainTensor& read, const char* name) const override;
  [[nodiscard]] ResultTensor make_result(const Dtype& dtype, std::optional<std::int64_t> count,
                                         py::handle like) const override {
    return {dtype, count, like};
  }
  void collective(const engine::Operation& operation, const GroupOwner& owner,
                  Seconds timeout) const override;
  void copy(const PeerCopy& copy) const override;
  void signal(const PadSignal& signal, Seconds timeout) const override;
  void update(const SymmetricAddress& word, std::size_t size, std::size_t peer,
              const signals::Update& update, std::byte* old) const override;
  void check_update(const SymmetricAddress& word, std::size_t peer,
                    signals::Update::Kind kind) const override;
  void wait(const SymmetricAddress& flag, const signals::Condition& condition,
            Seconds timeout) const override;
  [[nodiscard]] void* multicast(const Rendezvous& joined, Seconds timeout) const override;

  std::shared_ptr<nvshmem::Session> session;
  const DeviceHeap* heap;
  bool early_checks;
  std::function<void()> check_world;  ///< It takes the GIL itself.
  py::object backend;                 ///< The NvshmemBackend of symmem/_backends/nvshmem.
};

void bind_simulated_ranks(py::module_& module);

}  // namespace symmem::bindings

// Makes torch's own allocations symmetric, on the threads that ask.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <utility>

#include "torch/allocator/table.hpp"

namespace symmem::bridge {

inline void* allocate_captured(const char* device_type, int index, std::size_t size) {
  void* data = nullptr;
  check(table->allocate(device_type, index, size, capi::Table::kOwnPadSize, nullptr, &data));
  return data;
}

/// From the first capture on, it is torch's CPU allocator for good: storages keep their allocator,
/// and oneDNN frees through whichever is current. Other threads pay for one more virtual call.
class CapturingAllocator final : public c10::Allocator {
 public:
  /// Returns what this thread had asked before. Needs the GIL.
  static bool capture(bool wanted) {
    if (wanted && !usual) {
      usual = c10::GetCPUAllocator();
      c10::SetCPUAllocator(new CapturingAllocator, UINT8_MAX);
    }
    return std::exchange(capturing, wanted);
  }

  c10::DataPtr allocate(std::size_t size) override {
    if (!capturing || size == 0) return usual->allocate(size);
    const Pause pause;  // Allocating runs Python, whose finalizers may make tensors.
    void* data = allocate_captured("cpu", -1, size);
    return {data, data, table->release, c10::Device(c10::kCPU)};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) { table->release_if_ours(data) ? void() : usual->raw_deallocate(data); };
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  struct Pause {
    Pause() noexcept { capturing = false; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { capturing = true; }
  };

  static inline c10::Allocator* usual = nullptr;
  static inline thread_local bool capturing = false;
};

}  // namespace symmem::bridge

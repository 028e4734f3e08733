// Makes torch's own allocations symmetric, on the threads that ask.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/Exceptions.h>

#include "torch/allocator/table.hpp"

namespace symmem::bridge {

/// torch turns this error into a Python exception only once it has dropped its own locks.
class AllocationError final : public torch::PyTorchError {
 public:
  explicit AllocationError(capi::DeferredError error)
      : PyTorchError(error.message), type_(static_cast<PyObject*>(error.type)) {}
  PyObject* python_type() override { return type_; }

 private:
  PyObject* type_;
};

/// Returns null in a forked child, which has none of its parent's pools.
inline void* allocate_captured(bool on_gpu, std::size_t size, void* stream) {
  void* data = nullptr;
  if (const capi::DeferredError error = table->allocate_captured(on_gpu, size, stream, &data);
      error.type) {
    throw AllocationError(error);
  }
  return data;
}

/// From the first capture on, this is torch's CPU allocator for good: storages keep their
/// allocator, and oneDNN frees through whichever is current. Other threads pay for one more virtual
/// call.
class CapturingAllocator final : public c10::Allocator {
 public:
  /// Needs the GIL.
  static void capture(bool wanted) {
    if (wanted && !usual) {
      usual = c10::GetCPUAllocator();
      c10::SetCPUAllocator(new CapturingAllocator, UINT8_MAX);
    }
    capturing = wanted;
  }

  c10::DataPtr allocate(std::size_t size) override {
    void* data = capturing && size != 0 ? allocate_captured(false, size, nullptr) : nullptr;
    if (!data) return usual->allocate(size);
    return {data, data, table->release, c10::Device(c10::kCPU)};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) { table->release_if_ours(data) ? void() : usual->raw_deallocate(data); };
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  static inline c10::Allocator* usual = nullptr;
  static inline thread_local bool capturing = false;
};

/// Finds the user's line as each outermost operator starts, which is before it can hold a lock.
class OperatorSites {
 public:
  /// Sites are followed on this thread while more calls have passed true than false.
  static void follow(bool wanted) {
    followers += wanted ? 1 : -1;
    if (wanted && followers == 1) {
      callback = at::addThreadLocalCallback(
          at::RecordFunctionCallback(start, end)
              .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
    } else if (followers == 0) {
      at::removeCallback(callback);
    }
  }

 private:
  // torch copies a thread's callbacks to the threads that work for it, where nobody follows.
  static std::unique_ptr<at::ObserverContext> start(const at::RecordFunction& call) {
    if (!call.isAsync() && depth++ == 0 && followers != 0) table->note_site();
    return nullptr;
  }

  static void end(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if (!call.isAsync()) --depth;
  }

  static inline thread_local int followers = 0;
  static inline thread_local int depth = 0;
  static inline thread_local at::CallbackHandle callback = 0;
};

}  // namespace symmem::bridge

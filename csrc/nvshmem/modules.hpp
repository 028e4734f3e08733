// The CUDA modules that link NVSHMEM's device library: users' kernels, and two of symmem's own.
#pragma once

#include <initializer_list>
#include <set>

#include "nvshmem/device.hpp"

namespace symmem::nvshmem {

class Session;

/// The kernels for what only NVSHMEM's device library can do across the network. Their source and
/// parameters are in symmem/_backends/nvshmem/linked_kernels.py.
enum class LinkedKernel : std::uint8_t { atomic, transfer };

/// Each module has a copy of NVSHMEM's state, which NVSHMEM must fill in before the first launch,
/// and keeps writing to until it is told to stop. Thread-safe.
class Modules {
 public:
  struct Image {
    std::string code;
    unsigned threads = 0;  ///< The threads in one block.
  };
  using Compile = std::function<Image(const char* name)>;

  explicit Modules(Session& session) noexcept : session_(session) {}

  /// Call this before any other thread can use the object.
  void set_compiler(Compile compile) { compile_ = std::move(compile); }

  /// Call this before every launch of a module on `stream`. The first call waits for the device.
  /// The module must stay loaded until `finalize_all`.
  void initialize(Module module, Stream stream, Caller& caller);

  /// Compiles and initializes a kernel, unless that has been done.
  void prepare(LinkedKernel kernel, Stream stream, Caller& caller);

  void launch(LinkedKernel kernel, unsigned blocks, std::initializer_list<std::uint64_t> arguments,
              Stream stream, Caller& caller);

  void finalize_all() noexcept;

 private:
  struct Loaded {
    Function function = nullptr;
    unsigned threads = 0;
  };

  [[nodiscard]] Loaded loaded(LinkedKernel kernel) const;
  void wait_for_device(Stream stream, Caller& caller) const;

  Session& session_;
  Compile compile_;

  mutable std::mutex mutex_;  // Guards the rest. Never held while waiting.
  std::set<Module> initialized_;
  std::array<Loaded, 2> loaded_{};
};

}  // namespace symmem::nvshmem

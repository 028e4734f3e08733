#include "nvshmem/modules.hpp"

#include "nvshmem/session.hpp"

namespace symmem::nvshmem {

/// Loading or initializing a module waits for the device with no deadline, so we wait first.
void Modules::wait_for_device(Stream stream, Caller& caller) const {
  if (session_.device().capture_on(stream)) {
    throw Error(ErrorKind::usage,
                "a kernel that calls NVSHMEM must run once before it is captured in a CUDA graph");
  }
  session_.drain(caller);
}

void Modules::initialize(Module module, Stream stream, Caller& caller) {
  const auto known = [&] {
    const std::scoped_lock lock(mutex_);
    return initialized_.contains(module);
  };
  if (known()) return;
  wait_for_device(stream, caller);
  const Session::LockedApi nvshmem(session_);
  if (known()) return;
  if (const int result = nvshmem->init_module(module); result != 0) {
    throw Error(ErrorKind::backend_unavailable, "NVSHMEM refused a kernel's module (result ",
                result, "); its device library must not be newer than its host library");
  }
  const std::scoped_lock lock(mutex_);
  initialized_.insert(module);
}

Modules::Loaded Modules::loaded(LinkedKernel kernel) const {
  const std::scoped_lock lock(mutex_);
  return loaded_.at(static_cast<std::size_t>(kernel));
}

// If two threads both get here first, each loads a module, and either will do.
void Modules::prepare(LinkedKernel kernel, Stream stream, Caller& caller) {
  if (loaded(kernel).function) return;
  const char* name = kernel == LinkedKernel::atomic ? "symmem_atomic" : "symmem_transfer";
  const Image image = compile_(name);
  wait_for_device(stream, caller);
  const auto [module, function] = session_.device().load(image.code, name);
  initialize(module, stream, caller);
  const std::scoped_lock lock(mutex_);
  loaded_.at(static_cast<std::size_t>(kernel)) = {function, image.threads};
}

void Modules::launch(LinkedKernel kernel, unsigned blocks,
                     std::initializer_list<std::uint64_t> arguments, Stream stream,
                     Caller& caller) {
  prepare(kernel, stream, caller);
  // Triton adds parameters for scratch memory, which these kernels do not use. The driver reads
  // only as many as there are.
  constexpr std::size_t kMostParameters = 16;
  std::array<std::uint64_t, kMostParameters> values{};
  std::array<void*, kMostParameters> pointers{};
  std::ranges::copy(arguments, values.begin());
  std::ranges::transform(values, pointers.begin(), [](std::uint64_t& value) { return &value; });
  const Loaded ready = loaded(kernel);
  session_.device().launch(ready.function, {blocks, ready.threads}, pointers.data(), stream);
}

void Modules::finalize_all() noexcept {
  const Session::LockedApi nvshmem(session_);
  const std::scoped_lock lock(mutex_);
  for (Module module : std::exchange(initialized_, {})) nvshmem->finalize_module(module);
}

}  // namespace symmem::nvshmem

#include "nvshmem/libraries.hpp"

#include <dlfcn.h>

#include "core/error.hpp"

namespace symmem::nvshmem {
namespace {

class SharedObject {
 public:
  explicit SharedObject(const std::string& path)
      : path_(path), handle_(::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
    if (!handle_) throw Error(ErrorKind::backend_unavailable, "cannot load ", ::dlerror());
  }
  SharedObject(const SharedObject&) = delete;
  SharedObject& operator=(const SharedObject&) = delete;
  ~SharedObject() { ::dlclose(handle_); }

  template <class Prototype>
  void look_for(Prototype*& function, const char* symbol) const {
    function = reinterpret_cast<Prototype*>(::dlsym(handle_, symbol));
  }

  template <class Prototype>
  void find(Prototype*& function, const char* symbol) const {
    look_for(function, symbol);
    if (function) return;
    throw Error(ErrorKind::backend_unavailable, path_, " is too old: it has no ", symbol);
  }

 private:
  std::string path_;
  void* handle_;
};

#define SYMMEM_FIND(member, symbol, ...) object.find(calls.member, #symbol);
#define SYMMEM_LOOK_FOR(member, symbol, ...) object.look_for(calls.member, #symbol);

std::string name_of(const DriverCalls& calls, int result) {
  const char* name = nullptr;
  return calls.error_name(result, &name) == 0 && name ? name : cat("error ", result);
}

DriverCalls open_driver() {
  const SharedObject object("libcuda.so.1");
  DriverCalls calls;
  SYMMEM_DRIVER_CALLS(SYMMEM_FIND)
  SYMMEM_NEWER_DRIVER_CALLS(SYMMEM_LOOK_FOR)
  if (const int result = calls.init(0); result != 0) {
    throw Error(ErrorKind::backend_unavailable,
                "the CUDA driver does not start: ", name_of(calls, result));
  }
  return calls;
}

NvmlCalls open_nvml() {
  const SharedObject object("libnvidia-ml.so.1");
  NvmlCalls calls;
  SYMMEM_NVML_CALLS(SYMMEM_FIND)
  SYMMEM_NEWER_NVML_CALLS(SYMMEM_LOOK_FOR)
  if (const int result = calls.init(); result != 0)
    throw Error(ErrorKind::backend_unavailable,
                "NVML does not start: ", calls.error_string(result));
  return calls;
}

}  // namespace

const DriverCalls& driver() {
  static const DriverCalls calls = open_driver();
  return calls;
}

void check(int result, const char* doing) {
  if (result == 0) return;
  throw Error(result == kOutOfMemory ? ErrorKind::out_of_memory : ErrorKind::backend_unavailable,
              "CUDA failed while ", doing, ": ", name_of(driver(), result));
}

DeviceFacts describe_device(int ordinal) {
  constexpr const char* kDoing = "describing the device";
  constexpr int kLength = 256;
  const DriverCalls& cuda = driver();
  int device = 0;
  std::size_t memory = 0;
  std::array<char, kLength + 1> name{};
  std::array<char, kLength + 1> bus{};
  check(cuda.device(&device, ordinal), "looking for the device");
  check(cuda.device_name(name.data(), kLength, device), kDoing);
  check(cuda.device_bus(bus.data(), kLength, device), kDoing);
  check(cuda.device_memory(&memory, device), kDoing);
  const auto attribute = [&](int which) {
    int value = 0;
    check(cuda.device_attribute(&value, which, device), kDoing);
    return value;
  };
  return {name.data(),
          bus.data(),
          (10 * attribute(kCapabilityMajor)) + attribute(kCapabilityMinor),
          memory,
          attribute(kMultiprocessors),
          attribute(kHasVirtualMemory) != 0 && attribute(kHasRdmaWithVirtualMemory) != 0};
}

const NvmlCalls& nvml() {
  static const NvmlCalls calls = open_nvml();
  return calls;
}

NvshmemCalls open_nvshmem(const std::string& path) {
  const SharedObject object(path);
  NvshmemCalls calls;
  SYMMEM_NVSHMEM_CALLS(SYMMEM_FIND)
  return calls;
}

}  // namespace symmem::nvshmem

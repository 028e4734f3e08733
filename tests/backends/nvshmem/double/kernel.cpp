// NVRTC, and the product's own kernel, compiled for the host and run on the streams' threads.
#include <chrono>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>
#include <vector>

#include "double.hpp"

// What CUDA gives a kernel.
#define __global__
static thread_local struct {
  unsigned x;
} threadIdx, blockDim;
static void __nanosleep(unsigned) { ::usleep(100); }

namespace symmem::signals::kernel {
static std::uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
}  // namespace symmem::signals::kernel

#include "signals/device_kernel.cu"

namespace {

constexpr char kImage[] = "the signal kernel for sm_90";

/// The product must ask for the very text that is compiled above.
void require_current(const char* name, const char* text) {
  std::ostringstream file;
  file << std::ifstream(std::string(SOURCE_FOLDER "/") + name).rdbuf();
  require(file.str() == text, "the extension holds another version of the kernel: rebuild it");
}

}  // namespace

bool is_compiled_kernel(const char* image) { return std::strcmp(image, kImage) == 0; }

Work bind_kernel(unsigned threads, const void* argument) {
  return [threads, job = *static_cast<const symmem::signals::DeviceJob*>(argument)] {
    const auto run = [&](unsigned index) {
      threadIdx.x = index;
      blockDim.x = threads;
      symmem_signal(job);
    };
    const auto require_memory = [&] {
      require_live(job.network, sizeof(*job.network));
      require_live(job.pads[job.wait.rank], 1);
    };
    require_memory();
    {
      std::vector<std::jthread> others;
      for (unsigned index = 1; index < threads; ++index) others.emplace_back(run, index);
      run(0);
    }
    require_memory();
  };
}

EXPORT int nvrtcGetNumSupportedArchs(int* count) { return *count = 2, 0; }
EXPORT int nvrtcGetSupportedArchs(int* all) { return all[0] = 80, all[1] = 90, 0; }

EXPORT int nvrtcCreateProgram(void**, const char* text, const char* name, int headers,
                              const char** texts, const char** names) {
  require_current(name, text);
  for (int i = 0; i < headers; ++i) require_current(names[i], texts[i]);
  return 0;
}

EXPORT int nvrtcCompileProgram(void*, int, const char** options) {
  return std::strcmp(options[0], "--gpu-architecture=sm_90") == 0 ? 0 : 5;
}

EXPORT int nvrtcGetCUBINSize(void*, std::size_t* size) { return *size = sizeof(kImage), 0; }
EXPORT int nvrtcGetCUBIN(void*, char* image) { return std::strcpy(image, kImage), 0; }
EXPORT int nvrtcDestroyProgram(void**) { return 0; }

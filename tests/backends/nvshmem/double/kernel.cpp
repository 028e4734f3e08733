// NVRTC, and the product's own kernels, compiled for the host and run on threads.
#include <fstream>
#include <sstream>

#include "double.hpp"
#include "support/cuda_on_threads.hpp"
// After what CUDA gives them.
#include "collectives/cuda/kernels.cu"
#include "signals/device_kernel.cu"

namespace {

using symmem::collectives::cuda::Job;
using symmem::collectives::cuda::Kind;
using symmem::collectives::cuda::LocalJob;
using symmem::signals::DeviceJob;

constexpr char kImage[] = "symmem's kernels for sm_90";

/// The product must ask for the very text that is compiled above.
void require_current(const char* name, const char* text) {
  std::ostringstream file;
  file << std::ifstream(std::string(SOURCE_FOLDER "/") + name).rdbuf();
  require(file.str() == text, "the extension holds another version of the kernel: rebuild it");
}

void require_memory(const DeviceJob& job) {
  require_live(job.network, sizeof(*job.network));
  require_live(job.pads[job.wait.rank], 1);
}

void require_memory(const Job& job) {
  const bool scatters = job.kind == Kind::reduce_scatter || job.kind == Kind::all_to_all;
  require_live(job.input, job.piece * (scatters ? job.origin.ranks : 1));
  for (const std::byte* out : job.outputs) require_live(out, job.piece);
  require_live(job.workspaces[job.origin.rank], sizeof(*job.workspaces[0]));
}

void require_memory(const LocalJob& job) {
  require_live(job.to.first, job.nbytes);
  require_live(job.from.first, job.nbytes);
}

template <class Argument, void (*kKernel)(Argument)>
Work bind(unsigned blocks, unsigned threads, const void* argument) {
  return [=, job = *static_cast<const Argument*>(argument)] {
    require_memory(job);
    cuda_on_threads::run_grid(blocks, threads, [&] { kKernel(job); });
    require_memory(job);
  };
}

constexpr struct Kernel {
  const char* name;
  Work (*bind)(unsigned, unsigned, const void*);
} kKernels[] = {{"symmem_signal", bind<DeviceJob, symmem_signal>},
                {"symmem_collective", bind<Job, symmem_collective>},
                {"symmem_local_step", bind<LocalJob, symmem_local_step>}};

}  // namespace

bool is_compiled_kernel(const char* image) { return std::strcmp(image, kImage) == 0; }

const void* find_kernel(const char* name) {
  if (setting("DOUBLE_NO_PEER_ATOMICS")) {
    cuda_on_threads::before_atomic = [](const void* word) {
      require(!is_in_a_peers_heap(word), "an atomic crossed PCIe");
    };
  }
  for (const Kernel& kernel : kKernels) {
    if (std::strcmp(kernel.name, name) == 0) return &kernel;
  }
  return nullptr;
}

Work bind_kernel(const void* kernel, unsigned blocks, unsigned threads, const void* argument) {
  return static_cast<const Kernel*>(kernel)->bind(blocks, threads, argument);
}

EXPORT int nvrtcGetNumSupportedArchs(int* count) { return *count = 2, 0; }
EXPORT int nvrtcGetSupportedArchs(int* all) { return all[0] = 80, all[1] = 90, 0; }

EXPORT int nvrtcCreateProgram(void**, const char*, const char*, int headers, const char** texts,
                              const char** names) {
  for (int i = 0; i < headers; ++i) require_current(names[i], texts[i]);
  return 0;
}

EXPORT int nvrtcCompileProgram(void*, int, const char** options) {
  return std::strcmp(options[0], "--gpu-architecture=sm_90") == 0 ? 0 : 5;
}

EXPORT int nvrtcGetCUBINSize(void*, std::size_t* size) { return *size = sizeof(kImage), 0; }
EXPORT int nvrtcGetCUBIN(void*, char* image) { return std::strcpy(image, kImage), 0; }
EXPORT int nvrtcDestroyProgram(void**) { return 0; }

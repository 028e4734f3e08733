// NVRTC, and the product's own kernels, compiled for the host and run on threads.
#include <fstream>
#include <sstream>

#include "double.hpp"
#include "support/cuda_on_threads.hpp"
// After what CUDA gives them.
#include "collectives/cuda/kernels.cu"
#include "collectives/cuda/rows_kernels.cu"
#include "signals/device_kernel.cu"
#include "signals/word_kernels.cu"

namespace {

using symmem::collectives::cuda::Job;
using symmem::collectives::cuda::Kind;
using symmem::collectives::cuda::LocalJob;
using symmem::collectives::cuda::RowOperands;
using symmem::collectives::cuda::RowsJob;
using symmem::collectives::cuda::RowsStep;
using symmem::signals::DeviceJob;
using symmem::signals::UpdateJob;
using symmem::signals::WaitJob;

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

void require_memory(const RowOperands& operands) {
  for (const RowOperands::Side& side : {operands.input, operands.output})
    require_live(side.data, side.rows * operands.row_bytes);
  require_live(operands.splits, sizeof *operands.splits);
}

void require_memory(const RowsJob& job) { require_memory(job.operands); }
void require_memory(const RowsStep& step) { require_memory(step.operands); }
void require_memory(const WaitJob& job) { require_live(job.flag, sizeof *job.flag); }

void require_memory(const UpdateJob& job) {
  require(job.update.kind == symmem::signals::Update::Kind::set || !has_network_peers(),
          "a GPU's atomic is not atomic against a network card's");
  require_live(job.word, job.size);
}

template <class Argument, void (*kKernel)(Argument)>
Work bind(unsigned blocks, unsigned threads, void** arguments) {
  return [=, job = *static_cast<const Argument*>(arguments[0])] {
    require_memory(job);
    cuda_on_threads::run_grid(blocks, threads, [&] { kKernel(job); });
    require_memory(job);
  };
}

constexpr Kernel kKernels[] = {{"symmem_signal", bind<DeviceJob, symmem_signal>},
                               {"symmem_update", bind<UpdateJob, symmem_update>},
                               {"symmem_wait_until", bind<WaitJob, symmem_wait_until>},
                               {"symmem_collective", bind<Job, symmem_collective>},
                               {"symmem_local_step", bind<LocalJob, symmem_local_step>},
                               {"symmem_rows", bind<RowsJob, symmem_rows>},
                               {"symmem_rows_step", bind<RowsStep, symmem_rows_step>}};

}  // namespace

bool is_compiled_kernel(const char* image) { return std::strcmp(image, kImage) == 0; }

const Kernel* find_kernel(const char* name) {
  cuda_on_threads::after_trap = stop_device;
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

// As much of the CUDA runtime as torch's own allocator needs. With this library in LD_PRELOAD, a
// CUDA build of torch makes tensors and pools on its "GPUs", though it can run no kernel on them.
#include "double.hpp"

namespace {
thread_local int current_device = 0;
}

EXPORT int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, 0;
}

EXPORT int cudaDriverGetVersion(int* version) { return *version = 13000, 0; }
EXPORT int cudaGetLastError() { return 0; }
EXPORT int cudaGetDeviceCount(int* count) { return *count = 8, 0; }
EXPORT int cudaGetDevice(int* device) { return *device = current_device, 0; }
EXPORT int cudaSetDevice(int device) { return current_device = device, 0; }
EXPORT int cudaGetDeviceProperties(void*, int) { return 0; }
EXPORT int cudaDeviceSynchronize() { return synchronize_device(), 0; }

EXPORT int cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return *free = *total = std::size_t{4} << 30, 0;
}

EXPORT int cudaMalloc(void** memory, std::size_t size) {
  return *memory = std::aligned_alloc(512, size), 0;
}

EXPORT int cudaFree(void* memory) { return std::free(memory), 0; }

EXPORT int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -3, 0;
}

EXPORT int cudaThreadExchangeStreamCaptureMode(int*) { return 0; }
EXPORT int cudaStreamIsCapturing(void*, int* status) { return *status = 0, 0; }
EXPORT int cudaStreamGetCaptureInfo(void*, int* status) { return *status = 0, 0; }

// What the other bindings need of the NVSHMEM back end.
#pragma once

#include "bindings/heaps.hpp"
#include "nvshmem/abi.hpp"

namespace symmem::bindings {

/// This thread's current stream on a CUDA heap's device. Needs the GIL.
nvshmem::Stream current_stream(const DeviceHeap& heap);

}  // namespace symmem::bindings

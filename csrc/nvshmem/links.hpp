// Whether the link between two GPUs has atomics. NVSHMEM's p2p transport decides from the same
// three sources: the NVLink fabric, then CUDA, and then NVML, which ignores CUDA_VISIBLE_DEVICES.
#pragma once

#include <string>

namespace symmem::nvshmem {

/// Names the multi-node NVLink fabric of the GPU at this PCI bus id, or is empty if NVML knows of
/// none. All links within a fabric have atomics.
std::string fabric_of(const std::string& bus);

/// Is empty if the link between two GPUs of this machine is known to have atomics. Otherwise it
/// completes "the link ...".
std::string why_no_atomics(const std::string& own_bus, const std::string& peer_bus);

}  // namespace symmem::nvshmem

// The CUDA driver, NVML and NVSHMEM's host library, opened at run time. None is ever closed, since
// they keep threads of their own.
#pragma once

#include <string>

#include "nvshmem/abi.hpp"

namespace symmem::nvshmem {

/// The process's driver, initialised. Throws `backend_unavailable` if there is none.
const DriverCalls& driver();

/// Throws unless a driver call succeeded. `doing` completes "CUDA failed while ...".
void check(int result, const char* doing);

struct DeviceFacts {
  std::string name;
  std::string bus;  ///< The PCI bus id, which tells whether two processes use one card.
  int capability;   ///< The compute capability, such as 90.
  std::size_t memory;
  int multiprocessors;
  bool heap_can_grow;  ///< If not, NVSHMEM chooses a fixed heap by itself.
};

DeviceFacts describe_device(int ordinal);

/// NVML, initialised. Throws `backend_unavailable` if there is none.
const NvmlCalls& nvml();

/// Opens NVSHMEM's host library, which starts nothing. Throws `backend_unavailable`.
NvshmemCalls open_nvshmem(const std::string& path);

}  // namespace symmem::nvshmem

// The text of the CUDA kernels and their headers, which the build copies into the library.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

namespace symmem::nvshmem {

/// Each file's name as it is included, and its text. Those with kernels end in ".cu".
std::vector<std::pair<std::string_view, std::string_view>> kernel_sources();

}  // namespace symmem::nvshmem

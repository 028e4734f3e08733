// The text of the CUDA kernel and its headers, which the build copies into the library.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

namespace symmem::signals {

/// Each file's name as it is included, and its text. The kernel comes first.
std::vector<std::pair<std::string_view, std::string_view>> kernel_sources();

}  // namespace symmem::signals

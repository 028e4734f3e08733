// Large copies, where the C library's choice of method is not the best.
#pragma once

#include <cstddef>

namespace symmem::collectives {

/// Works as memmove does, on one part of a call that writes `total` bytes.
void copy_part(std::byte* to, const std::byte* from, std::size_t nbytes,
               std::size_t total) noexcept;

}  // namespace symmem::collectives

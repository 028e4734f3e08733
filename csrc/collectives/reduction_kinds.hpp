// What can be reduced, and how. Both the host compiler and NVRTC read this file.
#pragma once

#include "nvshmem/kernel_types.hpp"

namespace symmem::collectives {

enum class Scalar : std::uint8_t { f16, bf16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64 };
enum class Reduction : std::uint8_t { sum, avg, prod, min, max, band, bor, bxor };

}  // namespace symmem::collectives

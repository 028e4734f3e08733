// The standard types that kernels use. Both the host compiler and NVRTC read this file.
#pragma once

#ifdef __CUDACC_RTC__
// NVRTC has no standard library.
namespace std {
using size_t = unsigned long;
using uintptr_t = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long;
enum class byte : unsigned char {};
}  // namespace std
#else
#include <cstddef>
#include <cstdint>
#endif

namespace symmem::device {

/// The kernels' std::memory_order. Unless a primitive says otherwise, it has system scope, since it
/// must order other GPUs' accesses.
enum class Order : std::uint8_t { relaxed, acquire, release, acq_rel };

}  // namespace symmem::device

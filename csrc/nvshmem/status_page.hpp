// The page of host memory through which kernels and the host reach each other without waiting.
// Both the host compiler and NVRTC read this file.
#pragma once

#ifdef __CUDACC_RTC__
// NVRTC has no standard library.
namespace std {
using size_t = unsigned long;
using uint32_t = unsigned int;
using uint64_t = unsigned long;
enum class byte : unsigned char {};
}  // namespace std
#else
#include <cstddef>
#include <cstdint>
#endif

namespace symmem::nvshmem {

/// What the host needs in order to describe a kernel's timeout. The kernel only copies it.
struct WaitInfo {
  const char* call;
  const char* site;
  /// From `Session::name_for_faults`, or 0 if the timeout poisons no group.
  std::uint64_t group_to_poison;
  std::uint64_t timeout_ns;
  std::uint32_t channel;
  std::uint32_t rank;
};

struct StatusPage {
  static constexpr std::uint32_t kEmpty = 0;
  static constexpr std::uint32_t kClaimed = 1;
  static constexpr std::uint32_t kFull = 2;

  std::uint32_t cancelled;  ///< Set by the host: every wait gives up.
  /// A kernel that times out swaps kEmpty for kClaimed, fills in the fields below, and then stores
  /// kFull with release order.
  std::uint32_t state;
  std::uint32_t late_rank;
  WaitInfo wait;
};

}  // namespace symmem::nvshmem

// The page of host memory through which kernels and the host reach each other without waiting.
// Both the host compiler and NVRTC read this file.
#pragma once

#include "nvshmem/lane.hpp"
// This comes second, because under NVRTC it needs the standard types that lane.hpp brings.
#include "core/splits.hpp"

namespace symmem::nvshmem {

/// What the host needs in order to describe a wait on a signal or a flag. A kernel only copies it.
struct WaitInfo {
  const char* call;
  const char* site;
  std::uint64_t timeout_ns;
  std::uint32_t channel;
  std::uint32_t rank;

  // The rest is only for a wait on a flag, which has no channel. The kernel sets `seen`.
  const char* comparison;
  std::uint64_t value;
  std::uint64_t seen;
  bool is_signed;
};

/// What the host needs in order to describe a collective.
struct CollectiveInfo {
  const char* site;
  std::uint64_t timeout_ns;
  CallInfo call;
  std::uint32_t rank;
};

/// Why a kernel stopped the device.
struct FaultReport {
  enum class Fault : std::uint8_t {
    wait_timed_out,  ///< Only this fault sets `wait`. The others set `collective`.
    timed_out,
    peer_timed_out,  ///< Another member of the group gave up waiting for `late_rank`.
    calls_differ,
    splits,  ///< The splits of all_to_all_v are invalid.
  };
  struct Account {
    std::uint32_t rank;
    CallInfo call;
  };

  Fault fault;
  std::uint32_t late_rank;
  WaitInfo wait;
  CollectiveInfo collective;
  SplitsFault splits;
  /// If calls differ, these list every rank's; or across the network, two that differ.
  std::uint32_t account_count;
  Account accounts[kMostMappedRanks];  // NOLINT(*-avoid-c-arrays)
};

struct StatusPage {
  static constexpr std::uint32_t kEmpty = 0;
  static constexpr std::uint32_t kClaimed = 1;
  static constexpr std::uint32_t kFull = 2;

  std::uint32_t cancelled;  ///< The host sets it to make every slow wait run out.
  /// The first thread to find a fault swaps kEmpty for kClaimed, writes the report, and then stores
  /// kFull with release order. It never changes again.
  std::uint32_t state;
  FaultReport report;
};

}  // namespace symmem::nvshmem

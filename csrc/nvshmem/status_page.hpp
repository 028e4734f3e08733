// The page of host memory through which kernels and the host reach each other without waiting.
// Both the host compiler and NVRTC read this file.
#pragma once

#include "nvshmem/lane.hpp"
// After the standard types.
#include "core/splits.hpp"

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

  // Only for a wait on a flag, which has no channel and no late rank. The kernel sets `seen`.
  const char* comparison;
  std::uint64_t value;
  std::uint64_t seen;
  bool is_signed;
};

struct WaitReport {
  /// A kernel that times out swaps kEmpty for kClaimed, fills in the other fields, and then stores
  /// kFull with release order.
  std::uint32_t state;
  std::uint32_t late_rank;
  WaitInfo wait;
};

/// Why a collective on one lane wrote nothing, or gave up.
struct LaneReport {
  enum class Fault : std::uint32_t {  // NOLINT(performance-enum-size)
    calls_differ,
    /// The same, but found when NVSHMEM's collectives had been queued, and those may never end.
    calls_differ_too_late,
    splits,     ///< Those of all_to_all_v. Like calls that differ, they halt a mapped lane.
    timed_out,  ///< Waiting for `late_rank`.
    spoiled,    ///< By a peer that timed out waiting for `late_rank`.
  };
  struct Account {
    std::uint32_t rank;
    CallInfo call;
  };

  std::uint32_t state;  ///< As WaitReport::state.
  Fault fault;
  std::uint32_t rank;
  std::uint32_t late_rank;
  std::uint32_t number;  ///< As in the kernel's Origin.
  const char* site;
  std::uint64_t timeout_ns;
  CallInfo call;
  SplitsFault splits;
  /// If the calls differ: those of all ranks, or in a group across the network of two that differ.
  std::uint32_t account_count;
  Account accounts[kMostMappedRanks];  // NOLINT(*-avoid-c-arrays)
};

struct StatusPage {
  static constexpr std::uint32_t kEmpty = 0;
  static constexpr std::uint32_t kClaimed = 1;
  static constexpr std::uint32_t kFull = 2;

  std::uint32_t cancelled;  ///< Set by the host: every wait gives up.
  /// Apart, so that a timeout which poisons no group cannot hide one that does.
  WaitReport barrier;
  WaitReport signal;

  LaneReport lanes[kLanes];  // NOLINT(*-avoid-c-arrays)
};

}  // namespace symmem::nvshmem

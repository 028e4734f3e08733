// The layout of a rank's workspace in NVSHMEM's heap, for both the host compiler and NVRTC.
#pragma once

#include "nvshmem/kernel_types.hpp"

// NOLINTBEGIN(*-avoid-c-arrays): NVRTC has no std::array.
namespace symmem::nvshmem {

/// The largest group that symmem's own collective kernel serves.
constexpr std::uint32_t kMostMappedRanks = 72;
constexpr std::uint32_t kLanes = 64;

/// A warp's accesses are quickest when they fill whole cache lines.
constexpr std::size_t kLineBytes = 128;
/// What a buffer needs beyond its data, so that each rank's row can be rounded up to whole lines
/// and then shifted to the alignment of its original.
constexpr std::size_t kRowSlackBytes = 2 * kLineBytes * kMostMappedRanks;

/// A rank's call, for its peers to compare. Only the host reads it, in call_info.hpp.
struct CallInfo {
  std::uint64_t words[6];
};

/// What a rank writes to each member of its group, itself included, at a barrier.
struct alignas(64) Post {
  // Only a call's first barrier sets these three.
  CallInfo call;
  std::uint64_t offset;  ///< Where the rank's input is, counted from its workspace.
  std::uint32_t serial;  ///< The input allocation's serial, or 0 if peers may not touch it.

  std::uint32_t barrier;  ///< The barrier's number. Release and acquire publish all else.
};

/// One group's state on one rank. Peers write only `posts` and `given_up`, and with plain stores.
/// The counts are on the device, so that a graph's replays advance them too.
struct Lane {
  static constexpr std::size_t kOutboxBytes = 32 * 1024UL;

  /// Posts are indexed by the barrier's parity and the sender. No rank gets two barriers ahead.
  Post posts[2][kMostMappedRanks];
  /// A member that times out sets this to 1 more than the rank that it was waiting for. The others
  /// then stop without a timeout of their own.
  std::uint32_t given_up;
  std::uint32_t barriers;  ///< How many barriers this rank has arrived at.
  std::uint32_t arrivals;  ///< How many of its kernel's blocks have arrived at the next barrier.
  /// A small call's input, by the parity of its one barrier.
  alignas(kLineBytes) std::byte outbox[2][kOutboxBytes + kRowSlackBytes];
};

/// The workspace is allocated when NVSHMEM starts, since a subgroup cannot allocate by itself.
struct Workspace {
  static constexpr std::size_t kStagingBytes = 8UL << 20U;
  static constexpr std::size_t kSignalLocks = 251;

  /// Operands that peers cannot reach are copied here. All groups share this area, so the calls
  /// that may need it take turns.
  std::byte staging[2][kStagingBytes + kRowSlackBytes];
  Lane lanes[kLanes];
  /// These locks keep apart this rank's kernels that send the same signal. Peers never use them.
  std::uint32_t signal_locks[kSignalLocks];
};

}  // namespace symmem::nvshmem
// NOLINTEND(*-avoid-c-arrays)

// The arguments of the signal kernels. Both the host compiler and NVRTC read this file.
#pragma once

#include "nvshmem/status_page.hpp"
#include "signals/word.hpp"

namespace symmem::signals {

/// One channel between this rank and a peer that only the network reaches.
///
/// A stream can write to such a peer but cannot swap there. So each side counts, and copies its
/// counts to the other.
struct NetworkChannel {
  std::uint32_t sent;
  std::uint32_t taken;
  std::uint32_t peer_sent;   ///< The peer writes its `sent` here.
  std::uint32_t peer_taken;  ///< The peer writes its `taken` here.
};

struct DeviceJob {
  static constexpr std::uint32_t kPut = 1;
  static constexpr std::uint32_t kTake = 2;

  std::byte* const* pads;
  NetworkChannel* network;        ///< Null unless only the network reaches the peer.
  nvshmem::Workspace* workspace;  ///< This rank's workspace, for its signal locks.
  nvshmem::StatusPage* status_page;
  nvshmem::WaitInfo wait;
  std::uint32_t ranks;
  std::uint32_t first_peer;
  std::uint32_t end_peer;
  std::uint32_t steps;  ///< kPut, kTake, or both for a whole barrier.
};

struct UpdateJob {
  std::byte* word = nullptr;  ///< The target, which is on a mapped peer.
  std::byte* old = nullptr;   ///< Where the old value goes, unless it is a signal.
  std::uint32_t size = 0;
  Update update;
};

struct WaitJob {
  const std::uint64_t* flag;
  Condition condition;
  nvshmem::StatusPage* status_page;
  nvshmem::WaitInfo wait;
};

}  // namespace symmem::signals

// The arguments of all_to_all_v's kernels. Both the host compiler and NVRTC read this file.
//
// The host never sees the splits, so the ranks settle them on the device, in two exchanges of one
// record for each pair. A sender offers its piece. The receiver answers with where the piece will
// land, and with any fault that it has found. So all ranks know of a fault before any data moves.
#pragma once

#include "collectives/cuda/job.hpp"

namespace symmem::collectives::cuda {

/// An address is an offset from its rank's workspace, since that names it to any peer.
struct alignas(16) PieceOffer {
  std::uint64_t offset;
  std::int64_t rows;
  std::int32_t pe;
  bool symmetric;
};

struct alignas(16) PieceAnswer {
  std::uint64_t offset;
  std::size_t longest;  ///< The bytes of the longest piece that the rank receives from anyone.
  SplitsFault fault;
};

/// One copy for NVSHMEM's device library to make. symmem_transfer reads it as four words.
struct RemoteCopy {
  std::byte* to;
  const std::byte* from;
  std::size_t nbytes;
  std::int64_t pe;
};

/// Where one rank keeps its records. Each list is by peer.
struct RowTables {
  /// The blocks that share one peer's piece, across the network.
  static constexpr std::uint32_t kSegmentsForPeer = 4;

  struct alignas(16) OwnTotals {
    SplitsFault fault;  ///< The fault in this rank's own splits, if any.
    std::size_t received_bytes;
  };

  RowTables(std::byte* memory, std::uint32_t ranks)
      : totals(reinterpret_cast<OwnTotals*>(memory)),
        offers_sent(reinterpret_cast<PieceOffer*>(totals + 1)),
        offers_received(offers_sent + ranks),
        answers_sent(reinterpret_cast<PieceAnswer*>(offers_received + ranks)),
        answers_received(answers_sent + ranks),
        segments(reinterpret_cast<RemoteCopy*>(answers_received + ranks)) {}

  static constexpr std::size_t bytes_for(std::size_t ranks) {
    return sizeof(OwnTotals) + (ranks * ((2 * (sizeof(PieceOffer) + sizeof(PieceAnswer))) +
                                         (kSegmentsForPeer * sizeof(RemoteCopy))));
  }

  OwnTotals* totals;
  PieceOffer* offers_sent;
  PieceOffer* offers_received;
  PieceAnswer* answers_sent;
  PieceAnswer* answers_received;
  RemoteCopy* segments;
};
static_assert(RowTables::bytes_for(nvshmem::kMostMappedRanks) <= nvshmem::Lane::kOutboxBytes);

/// One rank's operands.
struct RowOperands {
  struct Side {
    std::byte* data;
    std::int64_t rows;
    bool symmetric;
  };

  Side input;
  Side output;
  std::size_t row_bytes;
  const std::int64_t* splits;
  std::int64_t* received;
};

/// The whole call, among mapped peers.
struct RowsJob {
  Job job;
  RowOperands operands;
};

/// One step on this GPU alone, between NVSHMEM's calls.
struct RowsStep {
  /// The last three concern a window: the `nbytes` of the operand from `at`, which are at `memory`.
  enum class Step : std::uint8_t { offer, answer, judge, plan_gets, plan_puts, unstage };

  JobOrigin origin;
  RowOperands operands;
  nvshmem::Workspace* workspace;
  std::int32_t pe;
  Step step;
  std::byte* memory;
  std::size_t at;
  std::size_t nbytes;
};

}  // namespace symmem::collectives::cuda

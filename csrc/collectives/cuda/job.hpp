// The arguments of the collective kernels. Both the host compiler and NVRTC read this file.
#pragma once

#include "collectives/reduction_kinds.hpp"
#include "nvshmem/status_page.hpp"

// NOLINTBEGIN(*-avoid-c-arrays): NVRTC has no std::array.
namespace symmem::collectives::cuda {

enum class Kind : std::uint8_t {
  barrier,
  all_reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  all_to_all,
  all_to_all_v
};

/// Who is calling: what a kernel needs in order to compare calls, and to report.
struct Origin : nvshmem::CollectiveInfo {
  std::uint32_t ranks;
  nvshmem::StatusPage* status_page;
};

/// One whole collective among ranks that have each other's memory mapped.
struct Job {
  Origin origin;
  Kind kind;
  Scalar scalar;
  Reduction reduction;
  std::uint32_t root;

  /// The bytes that one rank reads from another.
  std::size_t piece;
  /// It is one piece, or for reduce_scatter and all_to_all a piece for each rank.
  std::byte* input;
  std::uint32_t serial;  ///< As in a Post.

  // By rank. Only all_gather and all_to_all have more than the first output.
  std::byte* outputs[nvshmem::kMostMappedRanks];
  nvshmem::Workspace* workspaces[nvshmem::kMostMappedRanks];
  std::uint8_t lanes[nvshmem::kMostMappedRanks];
};

/// Rows of bytes, at equal distances.
struct Rows {
  std::byte* first;
  std::size_t pitch;
};

/// One step on this GPU alone, between two of NVSHMEM's collectives.
struct LocalJob {
  enum class Step : std::uint8_t {
    copy,
    reduce,    ///< All rows of `from`, into the first of `to`.
    announce,  ///< Writes this rank's call to `to`.
    compare,   ///< `from` has each rank's call. If any differs, it stops the device.
  };

  Origin origin;
  Step step;
  Scalar scalar;
  Reduction reduction;
  Rows to;
  Rows from;
  std::uint32_t rows;
  std::size_t nbytes;  ///< Of each row.
};

}  // namespace symmem::collectives::cuda
// NOLINTEND(*-avoid-c-arrays)

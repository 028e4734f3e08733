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

/// The width of `rows` rows of whole lines that together hold `nbytes`.
inline std::size_t row_width(std::size_t nbytes, std::uint32_t rows) {
  const std::size_t line_of_each = nvshmem::kLineBytes * rows;
  return (nbytes + line_of_each - 1) / line_of_each * nvshmem::kLineBytes;
}

/// The pieces in a rank's input.
inline std::uint32_t pieces_in(Kind kind, std::uint32_t ranks) {
  return kind == Kind::reduce_scatter || kind == Kind::all_to_all ? ranks : 1;
}

/// Whether a call among mapped peers needs only its lane. Any other may use the staging area.
inline bool is_one_shot(Kind kind, std::size_t piece, std::uint32_t ranks) {
  return kind != Kind::all_to_all_v &&
         piece <= row_width(nvshmem::Lane::kOutboxBytes, pieces_in(kind, ranks));
}

/// Who is calling: what a kernel needs in order to compare calls, and to report.
struct JobOrigin : nvshmem::CollectiveInfo {
  std::uint32_t ranks;
  nvshmem::StatusPage* status_page;
};

/// One whole collective among ranks that have each other's memory mapped.
struct Job {
  JobOrigin origin;
  Kind kind;
  Scalar scalar;
  Reduction reduction;
  std::uint32_t root;

  /// The bytes that one rank reads from another.
  std::size_t piece;
  /// The input is one piece, or for reduce_scatter and all_to_all a piece for each rank.
  std::byte* input;
  std::uint32_t serial;  ///< As in a Post.
  /// How much a rank stages at a time. It is the same on all ranks, and at most kStagingBytes.
  std::uint32_t strip;

  // These are indexed by rank. Only all_gather and all_to_all have more than the first output.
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

  JobOrigin origin;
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

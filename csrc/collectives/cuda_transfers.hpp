// NVSHMEM's calls that move data, queued on a stream. Their arguments must have been checked, and
// `Session::check_usable` asked: NVSHMEM answers a mistake by ending the process.
#pragma once

#include "nvshmem/session.hpp"

namespace symmem::collectives {

enum class Movement : std::uint8_t { broadcast, all_gather, all_to_all };

struct Transfer {
  std::byte* to;
  const std::byte* from;
  std::size_t nbytes;  ///< In a collective, of one rank's piece.
  nvshmem::Stream stream;
};

/// Collective over `team`, whose members pass the same symmetric addresses.
void move_on_stream(nvshmem::Session& session, nvshmem::Team team, Movement movement,
                    const Transfer& transfer, int root);

/// The remote side is named by its symmetric address here. For a peer that only the network
/// reaches, the local side must be symmetric too. The data has arrived when the stream goes on.
void put_on_stream(nvshmem::Session& session, const Transfer& transfer, int pe);
void get_on_stream(nvshmem::Session& session, const Transfer& transfer, int pe);

}  // namespace symmem::collectives

// put and get, queued on a stream. Their arguments must have been checked: NVSHMEM answers a
// mistake by ending the process.
#pragma once

#include "collectives/operand.hpp"
#include "nvshmem/session.hpp"

namespace symmem::collectives::cuda {

struct Transfer {
  bool sending = false;
  Operand local;
  /// The remote side, named by the place of its counterpart on this rank.
  Operand remote;
  int pe = 0;
  nvshmem::Stream stream = nullptr;
  const char* site = nullptr;  ///< The text lives as long as the process.
};

/// The data has arrived when the stream goes on.
void queue_transfer(nvshmem::Session& session, const Transfer& transfer);

}  // namespace symmem::collectives::cuda

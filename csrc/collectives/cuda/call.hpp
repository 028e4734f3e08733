// Queues one collective on a stream. Its arguments have been checked.
#pragma once

#include "collectives/cuda/rows_job.hpp"
#include "nvshmem/session.hpp"

namespace symmem::collectives::cuda {

/// With its default members, a call is a refusal: it differs from any that the peers may make.
struct StreamCall {
  nvshmem::Session& session;
  const nvshmem::Route& route;
  nvshmem::Stream stream;
  const char* site;  ///< The text lives as long as the process.
  Seconds timeout;

  // These mean what their namesakes in a Job do.
  nvshmem::CallInfo info{};
  Kind kind = Kind::barrier;
  Scalar scalar{};
  Reduction reduction{};
  std::uint32_t root = 0;
  std::size_t piece = 0;
  std::byte* input = nullptr;
  std::uint32_t serial = 0;

  /// For all_gather and all_to_all, the first of a piece for each rank.
  std::byte* output = nullptr;
  /// If a mapped all_gather's pieces lie apart, this has the address of each.
  std::span<std::byte* const> outputs{};

  RowOperands rows{};  ///< For all_to_all_v.

  [[nodiscard]] std::uint32_t ranks() const noexcept {
    return static_cast<std::uint32_t>(route.pes.size());
  }

  [[nodiscard]] JobOrigin origin() const noexcept {
    return {{site, nvshmem::in_nanoseconds(timeout), info, route.rank},
            ranks(),
            session.device().status_page_on_device()};
  }
};

/// Launches symmem's own kernel, for ranks that have each other's memory mapped.
void launch_mapped(const StreamCall& call);

/// What a round on the host has shown of a call across the network.
enum class Agreement : std::uint8_t {
  none,   ///< There was no round, so the calls are compared on the device.
  calls,  ///< The calls are alike.
  places  ///< So are their operands' places in the heap, which NVSHMEM can take as they are.
};

/// Queues NVSHMEM's collectives, with local steps between them. The call must not be a barrier.
void queue_across_network(const StreamCall& call, nvshmem::Team team, Agreement agreement,
                          Caller& caller);

/// Queues NVSHMEM's barrier and then, unless `kind` is that, its collective of this kind.
void queue_nvshmem_collective(const StreamCall& call, nvshmem::Team team, Kind kind,
                              std::byte* to = nullptr, const std::byte* from = nullptr,
                              std::size_t piece = 0);

/// all_to_all_v's part of `queue_across_network`, once the calls have been compared.
void queue_rows_across_network(const StreamCall& call, nvshmem::Team team, Caller& caller);

}  // namespace symmem::collectives::cuda

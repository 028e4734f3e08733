// Runs an Operation whose tensors are on a GPU.
#pragma once

#include "engine/operation.hpp"
#include "nvshmem/session.hpp"

namespace symmem::engine::gpu {

/// All that a call needs besides its arguments.
struct StreamContext {
  nvshmem::Session& session;
  const std::shared_ptr<Group>& group;
  nvshmem::Stream stream;
  const char* site;  ///< The text lives as long as the process.
  /// Whether a round on the host compares the ranks' calls. The kernel always compares them.
  bool early_checks;
  /// Runs at the group's first call, and throws if the group is not of the session's world.
  const std::function<void()>& check_world;
  Caller& caller;
};

/// Returns the group's route. The first call for a group is collective.
const nvshmem::Route& connect(const StreamContext& context);

/// Puts the stream behind the group's earlier calls, and its later calls behind the stream. Work
/// that another library queues between two such calls thus keeps its place among the group's calls.
void take_empty_turn(const StreamContext& context);

/// Queues the operation on the stream, and waits for nothing on the device. The tensors are plain.
/// The operation is all_reduce, broadcast, all_gather, reduce_scatter, all_to_all or all_to_all_v,
/// with no factor or bitwise reduction; or, on a mapped route, a barrier or an all_gather_list of
/// equal sizes.
void run(const Operation& operation, const StreamContext& context);

}  // namespace symmem::engine::gpu

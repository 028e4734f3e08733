// Runs an Operation whose tensors are on a GPU.
#pragma once

#include "engine/operation.hpp"
#include "nvshmem/session.hpp"

namespace symmem::engine::gpu {

/// All that a call needs besides its arguments.
struct Setting {
  nvshmem::Session& session;
  const std::shared_ptr<Group>& group;
  nvshmem::Stream stream;
  const char* site;  ///< It lives as long as the process.
  /// Whether a round on the host compares the ranks' calls. The kernel does in any case.
  bool early_checks;
  /// Runs at the group's first call, and throws if the group is not of the session's world.
  const std::function<void()>& check_world;
  Caller& caller;
};

/// Collective at a group's first call.
const nvshmem::Route& connect(const Setting& setting);

/// Puts the stream behind the group's earlier calls, and its later calls behind the stream. Work
/// that another library queues between two of these so keeps its place among the group's calls.
void take_empty_turn(const Setting& setting);

/// Queues the operation on the stream, and waits for nothing on the device. The tensors are plain.
/// It is all_reduce, broadcast, all_gather, reduce_scatter, all_to_all or all_to_all_v, with no
/// factor or bitwise reduction; or, on a mapped route, a barrier or an all_gather_list of equal
/// sizes.
void run(const Operation& operation, const Setting& setting);

}  // namespace symmem::engine::gpu

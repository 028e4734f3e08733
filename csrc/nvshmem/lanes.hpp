// Gives each group a lane in the workspace.
#pragma once

#include <array>

#include "core/collective.hpp"
#include "nvshmem/lane.hpp"

namespace symmem::nvshmem {

/// How a group's collectives reach its members.
struct Route {
  std::vector<int> pes;             ///< NVSHMEM's number for each rank.
  std::vector<std::uint8_t> lanes;  ///< By rank: its lane, in its own workspace.
  std::uint32_t rank = 0;
  /// Whether symmem's own kernel serves. If not, NVSHMEM's collectives do.
  bool mapped = false;

  [[nodiscard]] std::uint8_t own_lane() const { return lanes[rank]; }
};

/// A lane's counts are in step with its members', and a graph may use it at any time. So it keeps
/// those members for good, and serves one group of them after another. Thread-safe.
class Lanes {
 public:
  /// Sets a lane aside for the barriers of the heap's fences, and returns their route.
  const Route& open_for_fences(const std::shared_ptr<Group>& world);

  /// Null before `connect`. A route lasts as long as this object.
  [[nodiscard]] const Route* route_of(const Group& group) const;

  /// Takes one round. `maps_all` says whether this rank has addresses for every member.
  const Route& connect(Collective& collective, const std::shared_ptr<Group>& group, bool maps_all);

 private:
  struct State {
    bool taken = false;
    std::optional<Route> route;
    std::vector<std::weak_ptr<Group>> groups;
  };
  struct Proposal;

  Proposal propose(const Group& group, bool maps_all);

  mutable std::mutex mutex_;  // Guards the next. Never held while waiting.
  std::array<State, kLanes> states_;
};

}  // namespace symmem::nvshmem

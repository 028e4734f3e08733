// Gives each group a lane in the workspace.
#pragma once

#include <array>

#include "core/collective.hpp"
#include "nvshmem/lane.hpp"

namespace symmem::nvshmem {

/// How a group's collectives reach its members.
struct Route {
  std::vector<int> pes;             ///< NVSHMEM's number for each rank.
  std::vector<std::uint8_t> lanes;  ///< Each rank's lane, in that rank's own workspace.
  std::uint32_t rank = 0;
  /// Whether symmem's own kernel runs the collectives. If not, NVSHMEM does.
  bool mapped = false;

  [[nodiscard]] std::uint8_t own_lane() const { return lanes[rank]; }
};

/// A lane's counts are in step with its members', and a graph may use it at any time. So it keeps
/// those members for good, and serves one group of them after another. Thread-safe.
class Lanes {
 public:
  /// Sets a lane aside for the barriers of the heap's fences, and returns their route.
  const Route& open_for_fences(const std::shared_ptr<Group>& world);

  /// Returns null before the group's `connect`. A route lasts as long as this object.
  [[nodiscard]] const Route* route_of(const Group& group) const;

  /// Agrees on a route in one round. `maps_all` says whether this rank has mapped every member.
  const Route& connect(Collective& collective, const std::shared_ptr<Group>& group, bool maps_all);

 private:
  struct LaneState {
    bool taken = false;
    std::optional<Route> route;
    std::vector<std::weak_ptr<Group>> groups;
  };
  struct LaneCandidates;

  LaneCandidates candidates_for(const Group& group, bool maps_all);

  mutable std::mutex mutex_;  // Guards `states_`. It is never held while waiting.
  std::array<LaneState, kLanes> states_;
};

}  // namespace symmem::nvshmem

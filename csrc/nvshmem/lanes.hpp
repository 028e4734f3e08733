// Gives each group a lane in the workspace, and raises what the kernels on a lane have reported.
#pragma once

#include <array>
#include <functional>

#include "core/collective.hpp"
#include "nvshmem/status_page.hpp"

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
  explicit Lanes(StatusPage& status_page) noexcept : status_page_(status_page) {}

  /// Sets a lane aside for the barriers of the heap's fences, and returns their route.
  const Route& open_for_fences(const std::shared_ptr<Group>& world);

  /// Null before `connect`. A route lasts as long as this object.
  [[nodiscard]] const Route* route_of(const Group& group) const;

  /// Takes one round. `maps_all` says whether this rank has addresses for every member.
  const Route& connect(Collective& collective, const std::shared_ptr<Group>& group, bool maps_all);

  /// A call's place among this rank's on its lane.
  struct Ticket {
    std::uint32_t epoch;  ///< For Job::epoch.
    std::uint32_t number;
  };

  /// Every call takes one, even if it then raises.
  Ticket count_call(const Route& route);

  /// For the first job after an error for calls that differed: how many calls later it is. For any
  /// other job, 0. Ranks hear of the error at calls of their own. If their gaps differ, going on
  /// would pair one rank's step with another's next, so that poisons the group.
  std::uint16_t take_gap(const Route& route, Ticket ticket);

  /// Throws what a kernel has reported since the last call, if anything. `as_timeout` words one.
  /// A collective passes its route, and then hears only of its own lane's calls that differed:
  /// raising for another's would make its own differ.
  void check_faults(const std::function<Error(const std::string&)>& as_timeout, const Route* only);

 private:
  struct State {
    bool taken = false;
    bool spoiled = false;
    std::uint32_t epoch = 1;
    std::uint32_t calls = 0;
    std::uint32_t differed_at = 0;  // The number of that call, until the gap is taken.
    std::optional<Route> route;
    std::vector<std::weak_ptr<Group>> groups;
  };
  struct Proposal;

  Proposal propose(const Group& group, bool maps_all);

  StatusPage& status_page_;
  mutable std::mutex mutex_;  // Guards the next. Never held while waiting.
  std::array<State, kLanes> states_;
};

}  // namespace symmem::nvshmem

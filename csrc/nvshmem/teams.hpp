// NVSHMEM's teams. Only multicast and collectives across the network need one.
#pragma once

#include <map>

#include "core/collective.hpp"
#include "nvshmem/abi.hpp"

namespace symmem::nvshmem {

class Session;

/// What NVSHMEM's release and options mean for teams. It is equal on all ranks.
struct TeamRules {
  std::size_t most;  ///< NVSHMEM_MAX_TEAMS.
  /// Before release 3.9, a team that its members make by themselves does not know its first rank.
  bool start_is_unset;
  /// From release 3.5, a team with multicast gets its copies when it is made, and not at first use.
  bool copies_at_once;
  bool shares_multicast;      ///< Whether teams that look alike share their multicast.
  std::size_t network_radix;  ///< The barrier's radix where not all members are mapped.
};

/// Groups of the same ranks share a team, which lasts as long as the session. Thread-safe.
class Teams {
 public:
  Teams(Session& session, const TeamRules& rules) noexcept : session_(session), rules_(rules) {}

  void add_world(const Group& world);

  /// A group's team, or else why it can have none.
  struct TeamResult {
    std::optional<Team> team;
    std::string obstacle;
  };

  /// Looks the group's team up without communicating. The result is empty if only `create` can
  /// tell. `mapped` says whether all members have each other mapped.
  [[nodiscard]] std::optional<TeamResult> find(const Group& group, bool mapped) const;

  /// Makes the group's team, in two rounds and after a drain. All members get the same result.
  TeamResult create(Collective& collective);

  /// Destroys the subgroups' teams. It is collective over the world.
  void destroy_all() noexcept;

  /// NVSHMEM sets a large collective up at its first use, and ends the process if that is captured.
  /// So these keep the most that each call has moved outside a capture.
  void note_warm(Team team, std::string_view call, std::size_t nbytes);
  [[nodiscard]] bool is_warm(Team team, std::string_view call, std::size_t nbytes) const;

 private:
  [[nodiscard]] std::string known_obstacle(const Group& group, bool mapped) const;
  /// How many of NVSHMEM's teams a group's team may come to take.
  [[nodiscard]] std::size_t cost_of(const Group& group) const;
  [[nodiscard]] bool has_room(const Group& group) const;

  Session& session_;
  const TeamRules rules_;
  mutable std::mutex mutex_;  // Guards the rest. Never held while waiting.
  std::map<std::vector<int>, TeamResult> outcomes_;
  std::size_t taken_ = 0;  ///< The sum of `cost_of` over the subgroups' teams.
  std::map<std::pair<Team, std::string>, std::size_t> warm_;
};

}  // namespace symmem::nvshmem

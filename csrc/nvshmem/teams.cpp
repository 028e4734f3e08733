#include "nvshmem/teams.hpp"

#include <bit>

#include "nvshmem/session.hpp"

namespace symmem::nvshmem {
namespace {

// NVSHMEM ends the process if it runs out of teams while it is making one, so we count the most
// that it could need: its predefined teams, two more inside each of ours, and copies for multicast.
constexpr std::size_t kPredefinedTeams = 12;
constexpr std::size_t kPredefinedWithMulticast = 3;
constexpr std::size_t kTeamAndParts = 3;
constexpr std::size_t kMulticastCopies = 15;

bool evenly_spaced(const std::vector<int>& ranks) {
  return std::ranges::adjacent_find(ranks, [&](int one, int next) {
           return next - one != ranks[1] - ranks[0];
         }) == ranks.end();
}

}  // namespace

void Teams::add_world(const Group& world) {
  const std::scoped_lock lock(mutex_);
  outcomes_[world.world_ranks()].team = kWorldTeam;
}

std::optional<Teams::TeamResult> Teams::find(const Group& group, bool mapped) const {
  if (session_.limited())
    return TeamResult{{}, "NVSHMEM has none while ranks share a GPU without MPS"};
  const std::scoped_lock lock(mutex_);
  if (const auto known = outcomes_.find(group.world_ranks()); known != outcomes_.end())
    return known->second;
  std::string obstacle = known_obstacle(group, mapped);
  if (obstacle.empty()) return std::nullopt;
  return TeamResult{{}, std::move(obstacle)};
}

/// Says why NVSHMEM cannot serve this group, where it would make the team and then hang.
std::string Teams::known_obstacle(const Group& group, bool mapped) const {
  const std::size_t size = group.world_ranks().size();
  if (size == 1) return "it has one rank";
  if (!rules_.start_is_unset) return {};
  if (mapped && rules_.shares_multicast)
    return "NVSHMEM before 3.9 needs NVSHMEM_DISABLE_NVLS_SHARING=1";
  // The barrier has a sound form for these radixes. For any other it counts from the first rank.
  const std::size_t radix = mapped ? size : std::min(size, rules_.network_radix);
  if (!evenly_spaced(group.world_ranks()) || (std::has_single_bit(radix) && radix <= 32)) return {};
  return cat("NVSHMEM before 3.9 hangs in a barrier of radix ", radix,
             " among evenly spaced ranks (see NVSHMEM_BARRIER_TG_DISSEM_KVAL)");
}

std::size_t Teams::cost_of(const Group& group) const {
  // Unless copies are made at once, only NVSHMEM's collectives among mapped peers make them, and
  // those run only in groups that are too large for symmem's own kernel.
  const bool copied = rules_.copies_at_once || group.world_ranks().size() > kMostMappedRanks;
  return kTeamAndParts + (session_.has_multicast() && copied ? kMulticastCopies : 0);
}

bool Teams::has_room(const Group& group) const {
  // Another library that shares NVSHMEM may have the world copied.
  const std::size_t copied = rules_.copies_at_once ? kPredefinedWithMulticast : 1;
  const std::size_t at_start =
      kPredefinedTeams + (session_.has_multicast() ? copied * kMulticastCopies : 0);
  const std::scoped_lock lock(mutex_);
  return at_start + taken_ + cost_of(group) <= rules_.most;
}

Teams::TeamResult Teams::create(Collective& collective) {
  const Group& group = collective.group();
  collective.caller().will_block();
  // An id of 0 says that this rank has no room for another team.
  const std::uint64_t proposed = collective.attempt([&] {
    std::uint64_t id = 0;
    if (!has_room(group)) return id;
    session_.drain(collective.caller());
    if (Session::LockedApi(session_)->team_unique_id(&id) == 0) return id;
    throw Error(ErrorKind::backend_unavailable, "NVSHMEM could not name a new team");
  });
  const Records ids = collective.round(bytes_of(proposed));

  TeamResult outcome;
  if (std::ranges::any_of(ids, [](Bytes id) { return peek<std::uint64_t>(id) == 0; })) {
    outcome.obstacle = cat(
        "there is no room for another: start the job with NVSHMEM_MAX_TEAMS above ", rules_.most);
  } else {
    TeamConfig config{.unique_id = peek<std::uint64_t>(ids.front())};
    Team team = -1;
    const int result = Session::LockedApi(session_)->create_team(
        &team, &config, kTeamConfigHasUniqueId, group.size(), group.rank());
    if (result != 0 || team < 0) {
      collective.refuse(
          Error(ErrorKind::backend_unavailable, "NVSHMEM could not create a team for the group"));
    }
    collective.round();
    outcome.team = team;
  }
  const std::scoped_lock lock(mutex_);
  taken_ += outcome.team ? cost_of(group) : 0;
  return outcomes_[group.world_ranks()] = outcome;
}

void Teams::destroy_all() noexcept {
  const Session::LockedApi nvshmem(session_);
  // The map's order is one that all ranks share.
  for (const auto& [members, outcome] : outcomes_) {
    if (outcome.team && outcome.team != kWorldTeam) nvshmem->destroy_team(*outcome.team);
  }
}

void Teams::note_warm(Team team, std::string_view call, std::size_t nbytes) {
  const std::scoped_lock lock(mutex_);
  std::size_t& most = warm_[{team, std::string(call)}];
  most = std::max(most, nbytes);
}

bool Teams::is_warm(Team team, std::string_view call, std::size_t nbytes) const {
  const std::scoped_lock lock(mutex_);
  const auto found = warm_.find({team, std::string(call)});
  return found != warm_.end() && found->second >= nbytes;
}

}  // namespace symmem::nvshmem

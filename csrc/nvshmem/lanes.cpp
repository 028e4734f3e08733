#include "nvshmem/lanes.hpp"

#include <algorithm>
#include <bit>

namespace symmem::nvshmem {
namespace {

constexpr std::size_t kFenceLane = 0;
constexpr std::uint8_t kNoLane = kLanes;
static_assert(kLanes <= 64, "a set of lanes is one word");

bool has_ended(const std::weak_ptr<Group>& known) {
  const std::shared_ptr<Group> group = known.lock();
  return !group || group->closed();
}

}  // namespace

struct Lanes::LaneCandidates {
  // The set of lanes that serve the group's members, by their numbers on the group's rank 0.
  std::uint64_t alike = 0;
  std::uint64_t idle = 0;  ///< Those of `alike` whose groups have all ended.
  std::uint8_t fresh = kNoLane;
  bool maps_all = false;
  std::array<std::uint8_t, 6> unused{};
};

const Route& Lanes::open_for_fences(const std::shared_ptr<Group>& world) {
  const std::scoped_lock lock(mutex_);
  LaneState& state = states_[kFenceLane];
  state.groups = {world};
  return state.route.emplace(Route{
      world->world_ranks(), std::vector<std::uint8_t>(world->world_ranks().size(), kFenceLane),
      static_cast<std::uint32_t>(world->rank()), true});
}

const Route* Lanes::route_of(const Group& group) const {
  const std::scoped_lock lock(mutex_);
  for (const LaneState& state : std::span(states_).subspan(kFenceLane + 1)) {
    const auto is_this_group = [&](const std::weak_ptr<Group>& known) {
      return known.lock().get() == &group;
    };
    if (const std::optional<Route>& route = state.route;
        route && std::ranges::any_of(state.groups, is_this_group))
      return &*route;
  }
  return nullptr;
}

Lanes::LaneCandidates Lanes::candidates_for(const Group& group, bool maps_all) {
  const std::scoped_lock lock(mutex_);
  LaneCandidates own{.maps_all = maps_all};
  for (std::uint8_t lane = kFenceLane + 1; lane < kLanes; ++lane) {
    LaneState& state = states_.at(lane);
    if (!state.taken && own.fresh == kNoLane) {
      state.taken = true;
      own.fresh = lane;
    }
    if (!state.route || state.route->pes != group.world_ranks()) continue;
    std::erase_if(state.groups, has_ended);
    const std::uint64_t bit = std::uint64_t{1} << state.route->lanes.front();
    own.alike |= bit;
    if (state.groups.empty()) own.idle |= bit;
  }
  return own;
}

const Route& Lanes::connect(Collective& collective, const std::shared_ptr<Group>& group,
                            bool maps_all) {
  const LaneCandidates own = candidates_for(*group, maps_all);
  const auto give_back = [&] {
    if (own.fresh != kNoLane) states_.at(own.fresh).taken = false;
  };
  Route route{group->world_ranks(),
              {},
              static_cast<std::uint32_t>(group->rank()),
              group->world_ranks().size() <= kMostMappedRanks};
  LaneCandidates all = own;
  try {
    for (const Bytes record : collective.round(bytes_of(own))) {
      const auto theirs = peek<LaneCandidates>(record);
      all.alike &= theirs.alike;
      all.idle &= theirs.idle;
      all.fresh = std::max(all.fresh, theirs.fresh);
      route.mapped &= theirs.maps_all;
      route.lanes.push_back(theirs.fresh);
    }
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    give_back();
    throw;
  }

  // Groups that share a lane wait for each other, so they share only once half the lanes are taken.
  const bool must_share = all.idle == 0 && all.fresh >= kLanes / 2;
  const std::uint64_t reusable = must_share ? all.alike : all.idle;
  const std::scoped_lock lock(mutex_);
  if (reusable == 0 && all.fresh != kNoLane) {
    states_.at(own.fresh).groups = {group};
    return states_.at(own.fresh).route.emplace(std::move(route));
  }
  give_back();
  for (LaneState& state : states_) {
    if (state.route && state.route->pes == route.pes &&
        state.route->lanes.front() == std::countr_zero(reusable)) {
      state.groups.emplace_back(group);
      return *state.route;
    }
  }
  throw Error(ErrorKind::backend_unavailable,
              "a member of this group has run CUDA collectives in too many groups: its ",
              kLanes - 1, " lanes last until symmem.finalize()");
}

}  // namespace symmem::nvshmem

#include "nvshmem/lanes.hpp"

#include <map>

#include "nvshmem/call_info.hpp"

namespace symmem::nvshmem {
namespace {

constexpr std::size_t kFenceLane = 0;
constexpr std::uint8_t kNoLane = kLanes;
static_assert(kLanes <= 64, "a set of lanes is one word");

bool has_ended(const std::weak_ptr<Group>& known) {
  const std::shared_ptr<Group> group = known.lock();
  return !group || group->closed();
}

bool out_of_step(const LaneReport& report) {
  const auto gap_of = [](const CallInfo& call) { return std::bit_cast<PackedSignature>(call).gap; };
  return std::ranges::any_of(
      std::span(std::data(report.accounts), report.account_count),
      [&](const auto& account) { return gap_of(account.call) != gap_of(report.call); });
}

Error calls_differ(const LaneReport& report) {
  if (out_of_step(report)) {
    return Error(ErrorKind::asymmetry, text_of_call(report.call), " at ", report.site,
                 " wrote nothing: since their calls on CUDA differed, the ranks have made "
                 "different numbers of them");
  }
  if (report.account_count == 0) {
    return Error(ErrorKind::asymmetry, "ranks made different calls on CUDA before rank ",
                 report.rank, "'s at ", report.site,
                 ", and none since has written anything; restart the job");
  }
  std::map<std::string, std::vector<int>> ranks_by_call;
  for (const LaneReport::Account& account :
       std::span(std::data(report.accounts), report.account_count))
    ranks_by_call[text_of_call(account.call)].push_back(static_cast<int>(account.rank));
  std::map<int, std::string> lines;
  for (const auto& [call, ranks] : ranks_by_call)
    lines[ranks.front()] = cat("\n  ", ranks_text(ranks), ": ", call);

  std::string message =
      cat("ranks made different calls on CUDA, rank ", report.rank, " at ", report.site, ":");
  for (const auto& [rank, line] : lines) message += line;
  return Error(
      ErrorKind::asymmetry, message,
      report.fault == LaneReport::Fault::calls_differ
          ? "\nThat call wrote nothing, and neither have the group's collectives since."
          : "\nNVSHMEM's collectives had been queued by then, and may never end; restart the job.");
}

std::string timed_out(const LaneReport& report) {
  return cat(text_of_call(report.call), " at ", report.site, " failed on rank ", report.rank,
             ": rank ", report.late_rank, " did not join within ",
             report.fault == LaneReport::Fault::timed_out
                 ? cat(static_cast<double>(report.timeout_ns) / 1e9, " s")
                 : "a peer's timeout");
}

}  // namespace

struct Lanes::Proposal {
  // Lanes that have the group's members and have not been spoiled, by their numbers on its rank 0.
  std::uint64_t sound = 0;
  std::uint64_t idle = 0;  ///< Those of `sound` whose groups have all ended.
  std::uint8_t fresh = kNoLane;
  bool maps_all = false;
  std::array<std::uint8_t, 6> unused{};
};

const Route& Lanes::open_for_fences(const std::shared_ptr<Group>& world) {
  const std::scoped_lock lock(mutex_);
  State& state = states_[kFenceLane];
  state.groups = {world};
  return state.route.emplace(Route{
      world->world_ranks(), std::vector<std::uint8_t>(world->world_ranks().size(), kFenceLane),
      static_cast<std::uint32_t>(world->rank()), true});
}

const Route* Lanes::route_of(const Group& group) const {
  const std::scoped_lock lock(mutex_);
  for (const State& state : std::span(states_).subspan(kFenceLane + 1)) {
    const auto is_it = [&](const std::weak_ptr<Group>& known) {
      return known.lock().get() == &group;
    };
    if (const std::optional<Route>& route = state.route;
        route && std::ranges::any_of(state.groups, is_it))
      return &*route;
  }
  return nullptr;
}

Lanes::Proposal Lanes::propose(const Group& group, bool maps_all) {
  const std::scoped_lock lock(mutex_);
  Proposal own{.maps_all = maps_all};
  for (std::uint8_t lane = kFenceLane + 1; lane < kLanes; ++lane) {
    State& state = states_.at(lane);
    if (!state.taken && own.fresh == kNoLane) {
      state.taken = true;
      own.fresh = lane;
    }
    if (!state.route || state.spoiled || state.route->pes != group.world_ranks()) continue;
    std::erase_if(state.groups, has_ended);
    const std::uint64_t bit = std::uint64_t{1} << state.route->lanes.front();
    own.sound |= bit;
    if (state.groups.empty()) own.idle |= bit;
  }
  return own;
}

const Route& Lanes::connect(Collective& collective, const std::shared_ptr<Group>& group,
                            bool maps_all) {
  const Proposal own = propose(*group, maps_all);
  const auto give_back = [&] {
    if (own.fresh != kNoLane) states_.at(own.fresh).taken = false;
  };
  Route route{group->world_ranks(),
              {},
              static_cast<std::uint32_t>(group->rank()),
              group->world_ranks().size() <= kMostMappedRanks};
  Proposal all = own;
  try {
    for (const Bytes record : collective.round(bytes_of(own))) {
      const auto theirs = peek<Proposal>(record);
      all.sound &= theirs.sound;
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

  // Groups that share a lane share its timeouts, so they do only once half of the lanes are taken.
  const std::uint64_t reusable = all.idle != 0 || all.fresh < kLanes / 2 ? all.idle : all.sound;
  const std::scoped_lock lock(mutex_);
  if (reusable == 0 && all.fresh != kNoLane) {
    states_.at(own.fresh).groups = {group};
    return states_.at(own.fresh).route.emplace(std::move(route));
  }
  give_back();
  for (State& state : states_) {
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

Lanes::Ticket Lanes::count_call(const Route& route) {
  const std::scoped_lock lock(mutex_);
  State& state = states_.at(route.own_lane());
  return {state.epoch, ++state.calls};
}

std::uint16_t Lanes::take_gap(const Route& route, Ticket ticket) {
  const std::scoped_lock lock(mutex_);
  State& state = states_.at(route.own_lane());
  if (ticket.epoch != state.epoch || state.differed_at == 0) return 0;
  return static_cast<std::uint16_t>(ticket.number - std::exchange(state.differed_at, 0));
}

void Lanes::check_faults(const std::function<Error(const std::string&)>& as_timeout,
                         const Route* only) {
  for (std::size_t lane = 0; LaneReport& published : status_page_.lanes) {
    State& state = states_.at(lane++);
    // Acquire pairs with the kernel's release of the report; the release below hands the space
    // back.
    const std::atomic_ref fullness(published.state);
    if (fullness.load(std::memory_order_acquire) != StatusPage::kFull) continue;
    std::unique_lock lock(mutex_);
    // A spoiled lane's report stays full, which silences the kernels that are still queued on it.
    if (state.spoiled || fullness.load(std::memory_order_acquire) != StatusPage::kFull) continue;
    const bool differ = published.fault == LaneReport::Fault::calls_differ;
    const bool of_splits = published.fault == LaneReport::Fault::splits;
    if ((differ || of_splits) && only && &state != &states_.at(only->own_lane())) continue;
    if (of_splits || (differ && !out_of_step(published))) {
      state.differed_at = published.number;
      const bool halted = state.route && state.route->mapped && published.number != 0;
      const Error fault =
          differ ? calls_differ(published)
                 : error_for(
                       published.splits, cat(" at ", published.site),
                       halted ? ". The group's collectives since then have written nothing either."
                              : "");
      ++state.epoch;
      fullness.store(StatusPage::kEmpty, std::memory_order_release);
      throw Error(fault);
    }
    state.spoiled = true;
    const std::vector<std::weak_ptr<Group>> groups = state.groups;
    lock.unlock();
    const Error fault = differ || published.fault == LaneReport::Fault::calls_differ_too_late
                            ? calls_differ(published)
                            : as_timeout(timed_out(published));
    for (const std::weak_ptr<Group>& known : groups) {
      if (const std::shared_ptr<Group> group = known.lock()) group->poison(fault);
    }
    throw Error(fault);
  }
}

}  // namespace symmem::nvshmem

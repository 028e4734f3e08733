#include <algorithm>
#include <functional>
#include <random>

#include "check.hpp"
#include "host/tuner.hpp"

namespace symmem::test {
namespace {

using host::Distance;
using host::Stores;
using host::Way;
using std::chrono::microseconds;

constexpr Way kEveryOption{Stores::streaming, Stores::streaming, true, true};
constexpr Way kStreaming{.to_peer = Stores::streaming};

/// Calls in a tight loop on a made-up machine, with a clock of its own.
class Machine {
 public:
  using Costs = std::function<int(Way)>;

  Distance distance = Distance::near;

  /// Returns the mean of the calls' microseconds, without the noise.
  double run(int calls, const Costs& costs, std::size_t nbytes = std::size_t{1} << 20U) {
    double total = 0;
    for (int call = 0; call < calls; ++call) {
      const host::Tuners::Choice choice = tuners_.choose(0, nbytes, kEveryOption, distance);
      const int cost = costs(choice.way);
      total += cost;
      // One call in twenty is interrupted for longer than any way takes.
      const microseconds took(cost + static_cast<int>(random_() % 5) +
                              (random_() % 20 == 0 ? 4000 : 0));
      now_ += took;
      choice.record(took, now_);
    }
    return total / calls;
  }

 private:
  host::Tuners tuners_;
  Clock::time_point now_{std::chrono::hours(1)};
  std::mt19937 random_{5};
};

int near_cores(Way way) { return way.pulled ? 300 : way.to_peer == Stores::plain ? 115 : 155; }
int far_cores(Way way) { return way.pulled ? 350 : way.to_peer == Stores::plain ? 650 : 140; }

TEST(a_tuner_finds_whichever_way_is_fastest) {
  for (const Way fastest : {Way{}, kStreaming, Way{.short_chunks = true}, Way{.pulled = true},
                            Way{.to_peer = Stores::streaming, .to_result = Stores::streaming}}) {
    const auto costs = [&](Way way) { return way == fastest ? 100 : 150; };
    Machine machine;
    machine.run(100, costs, host::kUncachedBytes);
    CHECK(machine.run(5000, costs, host::kUncachedBytes) < 103);
  }
}

TEST(streaming_to_a_peer_must_win_clearly) {
  const auto costs = [](Way way) { return way.to_peer == Stores::streaming ? 85 : 100; };
  Machine machine;
  machine.run(100, costs);
  CHECK(machine.run(5000, costs) > 99);
}

TEST(a_tuner_follows_cores_that_move_unnoticed) {
  Machine machine;
  machine.run(100, near_cores);
  for (int move = 0; move < 3; ++move) {
    CHECK(machine.run(5000, near_cores) < 115 * 1.03);
    machine.run(40, far_cores);  // The best way has slowed down, so this takes only a few stints.
    CHECK(machine.run(5000, far_cores) < 140 * 1.1);
    machine.run(5000, near_cores);  // Here it has not, so this takes until a trial is due.
  }
}

TEST(cores_that_are_seen_to_move_get_their_way_at_once) {
  Machine machine;
  double near_total = 0;
  double far_total = 0;
  constexpr int kMoves = 300;
  for (int move = 0; move < kMoves; ++move) {
    machine.distance = Distance::near;
    near_total += machine.run(20, near_cores);
    machine.distance = Distance::far;
    far_total += machine.run(20, far_cores);
  }
  CHECK(near_total / kMoves < 115 * 1.05);
  CHECK(far_total / kMoves < 140 * 1.05);
}

TEST(a_way_that_won_because_the_machine_sped_up_does_not_stay) {
  const auto costs = [](Way way) { return way == Way{} ? 100 : 112; };
  Machine machine;
  machine.run(100, [&](Way way) { return 2 * costs(way); });
  bool sped_up = false;
  while (!sped_up) {
    machine.run(1, [&](Way way) {
      sped_up = way.short_chunks && way.to_peer == Stores::plain;
      return costs(way) * (sped_up ? 1 : 2);
    });
  }
  machine.run(20, costs);
  CHECK(machine.run(60, costs) < 104);
}

TEST(a_rangefinder_moves_on_three_samples_in_a_row_and_takes_those_without_a_pause) {
  host::Rangefinder finder;
  const Clock::time_point now(std::chrono::hours(1));
  const auto after = [&](std::initializer_list<int> loads) {
    for (const int load : loads) finder.record(std::chrono::nanoseconds(load), now);
    return finder.distance();
  };
  CHECK(after({60, 9000, 200, 60}) == Distance::near);
  CHECK(!finder.is_due(now) && finder.is_due(now + microseconds(500)));
  CHECK(after({200, 200}) == Distance::near && finder.is_due(now));
  CHECK(after({200}) == Distance::far && !finder.is_due(now));
  CHECK(after({30, 30, 200, 30, 30}) == Distance::far);
  CHECK(after({30}) == Distance::near);
}

TEST(a_beacon_that_has_not_been_lit_again_says_nothing) {
  host::Rangefinder finder;
  host::Beacon beacon{};
  beacon.light(1);
  for (int sample = 0; sample < 3; ++sample) finder.record(microseconds(1), {});
  for (int sample = 0; sample < 100; ++sample) finder.sample(beacon);
  CHECK(finder.distance() == Distance::far);
}

TEST(a_pause_during_a_trial_does_not_ban_that_way_for_long) {
  Machine machine;
  machine.run(100, [](Way way) { return way.to_peer == Stores::plain ? 650 : 1'000'000; });
  machine.run(15'000, far_cores);
  CHECK(machine.run(1000, far_cores) < 140 * 1.1);
}

TEST(a_tuner_tries_only_what_is_offered_and_suits_the_size) {
  const auto only = [](std::size_t nbytes, Way offered) {
    host::Tuners tuners;
    std::vector<Way> seen;
    for (int call = 1; call < 200; ++call) {
      const host::Tuners::Choice choice = tuners.choose(0, nbytes, offered);
      if (std::ranges::count(seen, choice.way) == 0) seen.push_back(choice.way);
      if (choice) choice.record(microseconds(10), Clock::time_point(microseconds(10 * call)));
    }
    return seen;
  };
  CHECK(only(1000, kEveryOption) == std::vector{Way{}});
  CHECK(only(100'000, kEveryOption) == std::vector{Way{}, kStreaming});
  CHECK(only(host::kUncachedBytes, kStreaming) == std::vector{Way{}, kStreaming});
  CHECK(only(host::kUncachedBytes, kEveryOption).size() == 8);
}

TEST(both_kinds_of_store_copy_exactly_the_bytes_at_any_alignment) {
  std::mt19937 random(6);
  std::vector<std::byte> from(300'000);
  for (std::byte& each : from) each = static_cast<std::byte>(random() | 1U);
  for (int trial = 0; trial < 60; ++trial) {
    const std::size_t nbytes = random() % (trial % 10 == 0 ? 290'000 : 3000);
    const std::byte* const source = &from[random() % 128];
    const std::size_t at = random() % 128;
    std::vector<std::byte> expected(nbytes + 256);
    std::vector<std::byte> to = expected;
    std::copy_n(source, nbytes, &expected[at]);
    host::copy_bytes(&to[at], source, nbytes, trial % 3 == 1 ? Stores::plain : Stores::streaming);
    CHECK(to == expected);
  }
}

}  // namespace
}  // namespace symmem::test

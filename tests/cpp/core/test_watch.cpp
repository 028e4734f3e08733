#include <algorithm>

#include "core/watch.hpp"
#include "world.hpp"

namespace symmem::test {
namespace {

TEST(watches_come_and_go_while_other_threads_allocate) {
  World world(1);
  Rank& rank = world.ranks[0];
  const Lease earlier = rank.allocate(1000);
  const auto work = [&] {
    for (int round = 0; round < 200; ++round) {
      Watch watch(4);
      watch.seed(rank.heap.device(), rank.heap.stats());
      const auto id = static_cast<BufferId>(rank.allocate(10)->id);
      watch.close();
      const Summary summary = watch.summary();
      CHECK(summary.peak_active >= 1010 && summary.peak_active <= 1030);
      CHECK(summary.dropped != 0 || std::ranges::count(summary.lives, id, &Lifetime::id) == 1);
    }
  };
  std::array others{std::async(std::launch::async, work), std::async(std::launch::async, work)};
  work();
  for (auto& other : others) other.get();
  CHECK(HeapObserver::installed.load() == nullptr);
}

TEST(a_full_journal_keeps_its_peak_and_its_worst_idlers) {
  Journal journal(8);
  for (BufferId id = -1; id >= -5000; --id) {
    journal.begin({.id = id, .nbytes = id == -7 ? 9999 : static_cast<std::size_t>(-id % 100)});
    journal.step({}, {});
    journal.end(id);
  }
  const Summary summary = journal.summary();
  CHECK(summary.peak_active == 9999 && summary.lives.size() + summary.dropped == 5000);
  CHECK(summary.lives.size() < 300 && std::ranges::count(summary.lives, -7, &Lifetime::id) == 1);
  CHECK(summary.levels.size() <= 16 && summary.levels.back().active() == 0);
  CHECK(std::ranges::count(summary.levels, 9999U, &Level::active) == 1);
  CHECK(std::ranges::is_sorted(summary.levels, {}, &Level::nanoseconds));
}

}  // namespace
}  // namespace symmem::test

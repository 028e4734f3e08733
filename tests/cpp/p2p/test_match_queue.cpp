#include <algorithm>
#include <list>
#include <random>

#include "check.hpp"
#include "p2p/match_queue.hpp"

namespace symmem::test {
namespace {

TEST(a_match_queue_picks_what_a_search_from_the_oldest_would) {
  using Queue = p2p::MatchQueue<int>;
  std::mt19937 random(4);
  Queue queue;
  std::list<std::pair<Queue::Position, int>> model;
  int matched = 0;
  for (int step = 0; step < 20000; ++step) {
    const auto tag = static_cast<std::int64_t>(random() % 40);
    const int peer = static_cast<int>(random() % 5) + p2p::kAnyRank;
    if (step % 50 == 49 && !model.empty()) {
      CHECK(queue.erase(model.back().first) && !queue.erase(model.back().first));
      model.pop_back();
    } else if (random() % 2 == 0) {
      model.emplace_back(queue.push(tag, peer, step), step);
    } else {
      const auto oldest = std::ranges::find_if(model, [&](const auto& item) {
        const int theirs = item.first.peer;
        return item.first.tag == tag &&
               (theirs == peer || theirs == p2p::kAnyRank || peer == p2p::kAnyRank);
      });
      const std::optional<int> popped = queue.pop(tag, peer);
      CHECK(popped == (oldest == model.end() ? std::nullopt : std::optional(oldest->second)));
      if (!popped) continue;
      model.erase(oldest);
      ++matched;
    }
  }
  CHECK(matched > 5000);
}

}  // namespace
}  // namespace symmem::test

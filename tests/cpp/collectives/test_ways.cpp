// The tuners take a group through every way in its first calls of each kind and size.
#include <random>

#include "collectives/collectives.hpp"
#include "world.hpp"

namespace symmem::test {
namespace {

using collectives::Algorithm;
using collectives::Operand;
using collectives::Pieces;

/// A tensor of words, which may lie in every second place of its memory.
class Words {
 public:
  Words(std::size_t count, bool strided)
      : stride_(strided ? 2 : 1),
        memory_(count * stride_),
        layout_{.axes = {{count, 8}}, .itemsize = 4} {}

  std::uint32_t& operator[](std::size_t at) { return memory_[at * stride_]; }
  Operand operand() {
    return {reinterpret_cast<std::byte*>(memory_.data()), 4 * memory_.size() / stride_, nullptr,
            stride_ == 1 ? nullptr : &layout_};
  }

 private:
  std::size_t stride_;
  std::vector<std::uint32_t> memory_;
  collectives::Layout layout_;
};

/// Makes one call with pieces of `piece` words, and checks its result at every 13th word and at the
/// last.
void call_and_check(Rank& rank, Algorithm algorithm, std::size_t piece, std::size_t call,
                    bool strided) {
  const auto self = static_cast<std::size_t>(rank.number);
  const auto ranks = static_cast<std::size_t>(rank.group->size());
  const auto value = [&](std::size_t of, std::size_t at) {
    return static_cast<std::uint32_t>(mix(mix(call, of), at));
  };
  const auto sum = [&](std::size_t at) {
    std::uint32_t total = 0;
    for (std::size_t of = 0; of < ranks; ++of) total += value(of, at);
    return total;
  };
  const auto each_sample = [&](std::size_t pieces, const auto& visit) {
    for (std::size_t start = 0; start < pieces * piece; start += piece) {
      for (std::size_t at = 0; at < piece; at += 13) visit(start + at);
      visit(start + piece - 1);
    }
  };
  Words in(ranks * piece, strided);
  Words out(ranks * piece, strided);
  each_sample(ranks, [&](std::size_t at) { in[at] = value(self, at); });
  const std::size_t root = call % ranks;
  Signature signature{.name = "call", .nbytes = piece};
  if (algorithm == Algorithm::reduce) signature.root = static_cast<int>(root);
  const collectives::Invocation invocation{*rank.group, signature, rank.caller};
  const auto add = collectives::find_reducer(collectives::Scalar::u32, collectives::Reduction::sum);
  const Pieces inputs(in.operand(), ranks);
  const Pieces outputs(out.operand(), ranks);
  switch (algorithm) {
    case Algorithm::all_reduce:
    case Algorithm::reduce:
      collectives::all_reduce(invocation, in.operand(), add);
      return each_sample(ranks, [&](std::size_t at) {
        CHECK(in[at] == (signature.root && root != self ? value(self, at) : sum(at)));
      });
    case Algorithm::reduce_scatter:
      collectives::reduce_scatter(invocation, outputs[0], inputs, add);
      return each_sample(1, [&](std::size_t at) { CHECK(out[at] == sum((self * piece) + at)); });
    case Algorithm::broadcast:
      collectives::broadcast(invocation, in.operand(), root);
      return each_sample(ranks, [&](std::size_t at) { CHECK(in[at] == value(root, at)); });
    case Algorithm::all_gather:
      collectives::all_gather(invocation, outputs, inputs[0]);
      return each_sample(ranks,
                         [&](std::size_t at) { CHECK(out[at] == value(at / piece, at % piece)); });
    default:
      collectives::all_to_all(invocation, outputs, inputs);
      return each_sample(ranks, [&](std::size_t at) {
        CHECK(out[at] == value(at / piece, (self * piece) + (at % piece)));
      });
  }
}

TEST(every_way_gives_every_collective_its_result) {
  for (const std::size_t ranks : {2U, 3U}) {
    World(ranks).run([&](Rank& rank) {
      auto& exchange = dynamic_cast<host::SharedMemoryExchange&>(*rank.group->exchange());
      for (int number = 0; number <= static_cast<int>(Algorithm::all_to_all); ++number) {
        const auto algorithm = static_cast<Algorithm>(number);
        std::vector<host::Way> seen;
        const std::size_t ways = algorithm >= Algorithm::broadcast ? 5 : 4;
        // The distance may change meanwhile, and each one's tuner starts from the first way.
        for (std::size_t call = 0; call < 200 && (call < 56 || seen.size() < ways); ++call) {
          call_and_check(rank, algorithm, (70'001 / ranks) + call, call, /*strided=*/false);
          const host::Way way = exchange.staging().last_choice.way;
          if (std::ranges::count(seen, way) == 0) seen.push_back(way);
        }
        CHECK(seen.size() == ways);
      }
    });
  }
}

TEST(all_ranks_go_by_the_farthest_distance_that_any_has_measured) {
  World(3).run([](Rank& rank) {
    auto& staging = dynamic_cast<host::SharedMemoryExchange&>(*rank.group->exchange()).staging();
    for (std::size_t turn = 0; turn < 24; ++turn) {
      const auto far_rank = static_cast<int>(turn / 6);
      // These lie in the future, so no real sample is due.
      const std::chrono::nanoseconds load(rank.number == far_rank ? 1000 : 1);
      for (int sample = 0; sample < 3; ++sample)
        staging.rangefinder.record(load, Clock::time_point::max());
      for (std::size_t call = 0; call < 2; ++call)
        call_and_check(rank, static_cast<Algorithm>(turn % 6), 50'000, call, /*strided=*/false);
      CHECK(staging.distance == (far_rank < 3 ? host::Distance::far : host::Distance::near));
    }
  });
}

// Two ranks write into each other's cells, which is safe only if each round leaves them as the next
// one expects, whatever the two rounds are for.
TEST(any_round_can_follow_any_other_between_two_ranks) {
  World(2).run([](Rank& rank) {
    std::mt19937 together(7);
    std::mt19937 alone(static_cast<unsigned>(rank.number));
    for (std::size_t call = 0; call < 600; ++call) {
      constexpr std::array<std::size_t, 5> kPieces{3, 100, 2500, 9000, 40'000};
      const std::size_t piece = kPieces.at(together() % kPieces.size());
      const auto choice = together() % 9;
      if (choice <= static_cast<unsigned>(Algorithm::all_to_all)) {
        call_and_check(rank, static_cast<Algorithm>(choice), piece, call, alone() % 5 == 0);
      } else if (choice == 6) {
        const std::vector own(piece, static_cast<std::byte>(call));
        for (const Bytes record : Collective(*rank.group, {.name = "long"}, rank.caller).round(own))
          CHECK(std::ranges::equal(record, own));
      } else if (choice == 7) {
        rank.barrier();
      } else {
        const std::size_t differs = piece << rank.number;
        CHECK_THROWS(asymmetry, call_and_check(rank, Algorithm::all_to_all, differs, call, false));
      }
    }
  });
}

}  // namespace
}  // namespace symmem::test

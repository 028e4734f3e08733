#include <random>

#include "network.hpp"

namespace symmem::test {
namespace {

using collectives::Operand;
using collectives::Pieces;
using Halves = std::vector<std::uint16_t>;

const engine::ElementType kBFloat16{"bfloat16", 2, engine::ElementType::Kind::bfloat};

/// Numbers of several magnitudes, whose sum is exact in float32, but not in bfloat16.
Halves noise(std::size_t count, int rank) {
  std::mt19937 random(static_cast<unsigned>(rank));
  Halves values(count);
  for (std::uint16_t& value : values)
    value = static_cast<std::uint16_t>((random() & 0x83ffU) | 0x3c00U);
  return values;
}

Operand operand_over(Halves& values) {
  return {reinterpret_cast<std::byte*>(values.data()), 2 * values.size()};
}

TEST(hosts_of_any_sizes_accumulate_in_float32) {
  for (const std::vector<std::size_t>& sizes : {std::vector<std::size_t>{2, 2}, {1, 3, 1, 1}}) {
    on_hosts(sizes, [](Group& group, engine::Transport& transport) {
      const auto ranks = static_cast<std::size_t>(group.size());
      const auto rank = static_cast<std::size_t>(group.rank());
      const engine::Combiner average(kBFloat16, collectives::Reduction::avg);
      Caller caller(Seconds(60));
      const Signature signature{.name = "test"};
      const engine::Invocation call{group, signature, caller};
      for (const std::size_t piece : {0UL, 7UL, 40'001UL}) {
        std::vector<Halves> all;
        std::vector<const std::byte*> inputs;
        for (int each = 0; each < group.size(); ++each)
          inputs.push_back(operand_over(all.emplace_back(noise(piece * ranks, each))).data);
        Halves expected(piece * ranks);
        collectives::reduce_into(operand_over(expected), inputs, average.reducer);

        Halves whole = all[rank];
        transport.all_reduce(call, operand_over(whole), average);
        CHECK(whole == expected);

        Halves part(piece);
        transport.reduce_scatter(call, operand_over(part), Pieces(operand_over(all[rank]), ranks),
                                 average);
        whole.assign(whole.size(), 0);
        transport.all_gather(call, Pieces(operand_over(whole), ranks), operand_over(part));
        CHECK(whole == expected);

        whole = all[rank];
        transport.broadcast(call, operand_over(whole), 3);
        CHECK(whole == all[3]);

        transport.alltoallv(call, Pieces(operand_over(whole), ranks),
                            Pieces(operand_over(all[rank]), ranks));
        for (std::size_t at = 0; at < whole.size(); ++at)
          CHECK(whole[at] == all[at / piece][(rank * piece) + (at % piece)]);
      }
    });
  }
}

TEST(a_rank_that_closes_its_group_from_another_thread_ends_every_call) {
  for (int trial = 0; trial < 8; ++trial) {
    on_hosts({2, 2}, [trial](Group& group, engine::Transport& transport) {
      const auto closer = std::async(std::launch::async, [&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(1 + (3 * trial)));
        if (group.rank() == trial % 4) group.close();
      });
      Halves values(200'000);
      Caller caller(Seconds(60));
      const Signature signature{.name = "test"};
      const auto kind = kind_thrown_by([&] {
        for (;;) {
          transport.all_reduce({group, signature, caller}, operand_over(values),
                               {kBFloat16, collectives::Reduction::sum});
        }
      });
      CHECK(group.rank() == trial % 4 || kind == ErrorKind::peer_lost);
    });
  }
}

}  // namespace
}  // namespace symmem::test

#include <random>

#include "collectives/collectives.hpp"
#include "world.hpp"

namespace symmem::test {
namespace {

using collectives::Reduction;
using collectives::Scalar;

/// The Python suite holds the fastest set to torch's results; this holds the others to the same.
TEST(every_instruction_set_gives_the_same_bits) {
  std::vector<decltype(&collectives::find_reducer)> sets{collectives::portable::find_reducer};
#if defined(__x86_64__)
  if (collectives::avx2::supported()) sets.push_back(collectives::avx2::find_reducer);
#endif
  std::mt19937 random(3);
  constexpr std::size_t kBytes = 1000;
  std::array<std::array<std::byte, kBytes>, 3> data{};
  for (auto& input : data) {
    // With this bit clear no float is a NaN, whose payload would depend on the operands' order.
    for (std::byte& each : input) each = static_cast<std::byte>(random() & 0xbfU);
  }
  const std::array<const std::byte*, 3> inputs{data[0].data(), data[1].data(), data[2].data()};
  for (int scalar = 0; scalar <= static_cast<int>(Scalar::u64); ++scalar) {
    for (int reduction = 0; reduction <= static_cast<int>(Reduction::bxor); ++reduction) {
      for (const std::size_t count : {2U, 3U}) {
        const auto result = [&](auto find) {
          std::vector<std::byte> out(kBytes);
          const collectives::Reducer reducer =
              find(static_cast<Scalar>(scalar), static_cast<Reduction>(reduction));
          if (reducer) reducer(std::array{out.data()}, std::span(inputs).first(count), kBytes);
          return out;
        };
        for (const auto find : sets) CHECK(result(find) == result(collectives::find_reducer));
      }
    }
  }
}

/// The wider sets convert float16 in hardware, and all Reducers take bfloat16 in pairs. A Fold does
/// neither.
TEST(every_16_bit_float_is_reduced_to_the_same_bits_by_every_set) {
  std::vector<decltype(&collectives::find_reducer)> sets{collectives::portable::find_reducer,
                                                         collectives::find_reducer};
#if defined(__x86_64__)
  if (collectives::avx2::supported()) sets.push_back(collectives::avx2::find_reducer);
#endif
  constexpr std::size_t kCount = (1U << 16U) + 3;
  std::mt19937 random(8);
  std::vector<std::uint16_t> every(kCount);
  std::iota(every.begin(), every.end(), 0);
  std::vector<std::uint16_t> others(kCount);
  // Of two NaNs, either may give the sign. So these have the top bit of the exponent clear.
  for (std::uint16_t& each : others) each = static_cast<std::uint16_t>(random() & 0xbfffU);
  const std::array inputs{reinterpret_cast<const std::byte*>(every.data()),
                          reinterpret_cast<const std::byte*>(others.data())};
  for (const Scalar scalar : {Scalar::f16, Scalar::bf16}) {
    for (const Reduction reduction :
         {Reduction::sum, Reduction::avg, Reduction::prod, Reduction::min, Reduction::max}) {
      std::vector<std::byte> expected(2 * kCount);
      collectives::find_partial_reducer(scalar, reduction)
          .run({{}, inputs, expected.size(), inputs.size(), expected.data()});
      for (const auto find : sets) {
        std::vector<std::byte> out(expected.size());
        find(scalar, reduction)(std::array{out.data()}, inputs, out.size());
        CHECK(out == expected);
      }
    }
  }
}

TEST(all_reduce_stays_inside_its_operands) {
  World(3).run([](Rank& rank) {
    for (const std::size_t count : {0U, 1U, 1001U, 150001U}) {
      std::vector<std::int32_t> plain(count, rank.number + 1);
      Lease lease = rank.allocate(4 * count);
      const std::span shared(reinterpret_cast<std::int32_t*>(lease.data()), count);
      std::ranges::copy(plain, shared.begin());
      const Signature signature{.name = "all_reduce", .nbytes = 4 * count};
      const collectives::Invocation invocation{*rank.group, signature, rank.caller};
      const collectives::Reducer sum = collectives::find_reducer(Scalar::i32, Reduction::sum);
      collectives::all_reduce(invocation, {reinterpret_cast<std::byte*>(plain.data()), 4 * count},
                              sum);
      collectives::all_reduce(invocation, {lease.data(), 4 * count, &lease}, sum);
      CHECK(std::ranges::count(plain, 6) == std::ssize(plain) && std::ranges::equal(plain, shared));
    }
  });
}

}  // namespace
}  // namespace symmem::test

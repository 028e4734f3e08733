#include <random>

#include "world.hpp"

namespace symmem::test {
namespace {

TEST(the_arena_never_overlaps_and_coalesces_completely) {
  const host::HolderTable table(host::SharedFile::create("test", host::HolderTable::kBytes));
  host::Arena arena(table, host::HolderTable::kBytes);
  std::mt19937 random(2);
  std::map<std::size_t, std::size_t> taken;
  for (int step = 0; step < 20000; ++step) {
    if (taken.size() < 200 && random() % 2 == 0) {
      const std::size_t size = (1 + (random() % 16)) * 4096;
      arena.make_room(size);
      const auto [range, fresh] = taken.emplace(arena.take(size), size);
      CHECK(fresh);
      CHECK(std::next(range) == taken.end() || range->first + size <= std::next(range)->first);
      CHECK(range == taken.begin() ||
            std::prev(range)->first + std::prev(range)->second <= range->first);
    } else if (!taken.empty()) {
      const auto range =
          std::next(taken.begin(), static_cast<std::ptrdiff_t>(random() % taken.size()));
      arena.give_back(range->first, range->second);
      taken.erase(range);
    }
  }
  for (const auto& [offset, size] : taken) arena.give_back(offset, size);
  const std::size_t whole = arena.segment_at(host::HolderTable::kBytes).size();
  arena.make_room(whole);
  CHECK(arena.take(whole) == host::HolderTable::kBytes);
}

TEST(records_may_be_longer_than_a_cell) {
  World(3).run([](Rank& rank) {
    const auto record_of = [](std::size_t number) {
      std::vector<std::byte> record(number * (host::SharedMemoryExchange::kRecordBytes + 7));
      for (std::size_t at = 0; at < record.size(); at += 101)
        record[at] = static_cast<std::byte>(at + number);
      return record;
    };
    Collective collective(*rank.group, {.name = "long"}, rank.caller);
    for (std::size_t number = 0;
         const Bytes record : collective.round(record_of(static_cast<std::size_t>(rank.number)))) {
      CHECK(std::ranges::equal(record, record_of(number++)));
    }
    CHECK(collective.round()[2].empty());
  });
}

TEST(a_round_that_races_with_a_deadline_has_one_verdict) {
  std::array<int, 2> outcomes{};
  for (int delay = 0; delay < 2400; delay += 10) {
    World world(3);
    std::atomic<int> completed = 0;
    world.run([&](Rank& rank) {
      Caller hasty(Seconds(rank.number == 0 ? 0.001 : 60));
      if (rank.number == 2)
        std::this_thread::sleep_for(std::chrono::microseconds(delay < 2300 ? delay : 50000));
      completed +=
          !kind_thrown_by([&] { Collective(*rank.group, {.name = "race"}, hasty).round(); });
    });
    CHECK(completed == 0 || completed == 3);
    ++outcomes.at(completed == 0 ? 0 : 1);
  }
  CHECK(outcomes[0] > 0 && outcomes[1] > 0);
}

TEST(closing_a_group_ends_a_wait_on_another_thread) {
  World world(2);
  Rank& rank = world.ranks[0];
  auto waiting =
      std::async(std::launch::async, [&] { return kind_thrown_by([&] { rank.barrier(); }); });
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  rank.group->close();
  CHECK(waiting.wait_for(std::chrono::seconds(30)) == std::future_status::ready && waiting.get());
}

TEST(a_token_that_changes_during_the_copy_spoils_it) {
  const std::uint64_t data = 1;
  std::uint64_t token = 2;
  const auto memory = host::ForeignMemory::of(bytes_of(data).data(), &token);
  CHECK(!memory.read(std::as_writable_bytes(std::span(&token, 1)), 2) && token == data);
}

TEST(foreign_memory_is_read_only_from_the_process_that_has_the_token) {
  const std::uint64_t token = host::random_word();
  const std::vector<std::byte> data(10'000, std::byte{7});
  std::vector<std::byte> copy(data.size());
  host::ForeignMemory memory = host::ForeignMemory::of(data.data(), &token);
  CHECK(memory.read(copy, token) && copy == data);
  CHECK(!memory.read(copy, token + 1));
  memory.address = 4096;
  CHECK(!memory.read(copy, token));
}

}  // namespace
}  // namespace symmem::test

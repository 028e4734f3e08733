#include <deque>
#include <random>

#include "world.hpp"

namespace symmem::test {
namespace {

TEST(only_leases_keep_an_allocation_active) {
  World world(1);
  Heap& heap = world.ranks[0].heap;
  Lease first = world.ranks[0].allocate(100);
  const AllocationId id = first->id;
  const std::byte* address = first.data();
  Lease second = heap.lease_at(address + 99);
  CHECK(second && !heap.lease_at(address + 101));
  first = Lease{};
  CHECK(heap.active_allocations() == 1);
  CHECK_THROWS(in_use, heap.close(false));
  second = Lease{};
  CHECK(heap.active_allocations() == 0 && heap.stats().reserved_bytes == 0);

  const Lease next = world.ranks[0].allocate(100);
  CHECK(next.data() == address && next->id != id && !heap.lease(id));
}

TEST(a_block_is_pending_until_its_last_sharer_releases) {
  World(2).run([](Rank& rank) {
    Lease lease = rank.allocate(5000);
    *lease.data() = std::byte{42};
    const std::byte* theirs = rank.rendezvous(lease).mapping->buffers[0];
    if (rank.number == 0) lease = Lease{};
    rank.heap.collect(rank.group, rank.caller);
    if (rank.number == 0) CHECK(rank.heap.snapshot().at(0).holders == std::vector{1});
    if (rank.number == 1) CHECK(*theirs == std::byte{42});
    rank.barrier();
    lease = Lease{};
    rank.barrier();
    CHECK(*theirs == std::byte{0});  // Its page was returned, with no further call.
    CHECK(rank.heap.stats().reserved_bytes == 0);
  });
}

TEST(a_sharer_that_vanishes_counts_as_released) {
  World world(2);
  std::optional<host::Endpoint> stranger(std::in_place);
  Rank& owner = world.ranks[0];
  Lease lease = owner.allocate(100);
  world.run([&](Rank& rank) {
    rank.rendezvous(rank.number == 0 ? lease : static_cast<const Lease&>(rank.allocate(100)));
  });
  const auto peer = owner.endpoint->attach(stranger->id(), stranger->holder_table().file().fd(),
                                           stranger->liveness_pipe());
  const host::HolderTable& table = owner.endpoint->holder_table();
  const auto location = std::bit_cast<host::Location>(owner.heap.remote_key(lease));
  CHECK(!table.hold(location.row, location.generation + 1, peer->slot()));
  CHECK(table.hold(location.row, location.generation, peer->slot()));
  lease = Lease{};
  CHECK(owner.heap.stats().pending_allocations == 1);
  stranger.reset();
  CHECK(owner.heap.stats().pending_allocations == 0);
}

/// Each rank allocates on one thread while two others drop its leases and empty its pool.
void churn(Rank& rank) {
  const MemPool pool(rank.heap);
  std::mutex mutex;
  std::deque<Lease> shelf;
  const auto drop_one = [&] {
    Lease dropped;
    const std::scoped_lock lock(mutex);
    if (shelf.empty()) return;
    dropped = std::move(shelf.front());
    shelf.pop_front();
  };
  const auto meddle = [&](const std::stop_token& stop) {
    for (unsigned step = 0; !stop.stop_requested(); ++step) {
      drop_one();
      if (step % 16 == 0) pool.empty_cache();
      if (step % 8 == 0) rank.heap.snapshot();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  };
  {
    const std::array<std::jthread, 2> meddlers{std::jthread(meddle), std::jthread(meddle)};
    std::mt19937 random(1);
    for (int step = 0; step < 400; ++step) {
      const std::size_t nbytes = 1 + (random() % 4 * 5000);
      Lease lease = rank.allocate(nbytes, random() % 2 * pool.id());
      const auto mark = static_cast<std::byte>(1 + (step % 255));
      *lease.data() = mark;
      const Mapping& mapping = *rank.rendezvous(lease).mapping;
      for (const std::byte* buffer : mapping.buffers) CHECK(*buffer == mark);
      const std::scoped_lock lock(mutex);
      shelf.push_back(std::move(lease));
    }
  }
  shelf.clear();
  pool.empty_cache();
  rank.heap.collect(rank.group, rank.caller);
  CHECK(rank.heap.stats().reserved_bytes == 0 && rank.heap.stats().heap_bytes == 0);
}

TEST(releases_may_come_from_any_thread) { World(3).run(churn); }

/// A back end that writes down its collective calls. Blocks come from a real host back end.
class Logged final : public Backend {
 public:
  Logged(std::shared_ptr<Backend> inner, std::vector<std::string>& log)
      : inner_(std::move(inner)), log_(log) {}
  [[nodiscard]] std::size_t granule() const noexcept override { return inner_->granule(); }
  [[nodiscard]] std::size_t heap_bytes() const noexcept override { return inner_->heap_bytes(); }
  void make_room(std::size_t size) override { inner_->make_room(size); }
  Block reserve(std::size_t size) override { return note("reserve", inner_->reserve(size)); }
  void free(const Block& block) noexcept override { inner_->free(note("free", block)); }
  void zero(std::byte* begin, std::size_t size, Caller& caller) override {
    inner_->zero(begin, size, caller);
  }
  RemoteKey share(Block& block, bool keep) override { return inner_->share(block, keep); }
  std::unique_ptr<Mapping> map(const Block& block, std::size_t pad_offset, const Group& group,
                               std::span<const RemoteKey> keys, Caller& caller) override {
    return inner_->map(block, pad_offset, group, keys, caller);
  }
  void release(Block& block, bool keep) noexcept override { inner_->release(block, keep); }
  void recycle(Block& block) noexcept override { inner_->recycle(block); }

 private:
  Block note(const char* call, const Block& block) {
    log_.push_back(cat(call, " ", block.size, " at ", block.cookie[0]));
    return block;
  }
  std::shared_ptr<Backend> inner_;
  std::vector<std::string>& log_;
};

TEST(collective_heaps_make_the_same_calls_whatever_the_threads_do) {
  std::array<std::vector<std::string>, 3> logs;
  World(3, true, [&](Rank& rank) {
    return std::make_shared<Logged>(World::host_backend(rank),
                                    logs.at(static_cast<std::size_t>(rank.number)));
  }).run(churn);
  CHECK(logs[0].size() > 400 && logs[0] == logs[1] && logs[0] == logs[2]);
}

TEST(a_bucket_map_answers_as_a_tree_does) {
  BucketMap<int, 4> buckets;
  std::map<std::uint64_t, int> tree;
  std::mt19937 random(4);
  for (int step = 0; step < 20000; ++step) {
    const std::uint64_t key = random() % 300;
    if (tree.erase(key) != 0) {
      buckets.erase(key);
    } else if (tree.size() < 40) {
      buckets.insert(key, tree[key] = step);
    }
    const std::uint64_t asked = random() % 320;
    const auto next = tree.upper_bound(asked);
    const auto* found = buckets.floor(asked);
    CHECK(next == tree.begin() ? !found : found && found->value == std::prev(next)->second);
    CHECK(buckets.size() == tree.size());
  }
}

TEST(serials_survive_the_wire) {
  const Serials serials({9, 3, 4, 5, 1});
  std::vector<std::byte> record;
  serials.append_to(record);
  Bytes rest = record;
  CHECK(Serials::take_from(rest).list() == std::vector<std::uint64_t>{1, 3, 4, 5, 9} &&
        rest.empty());
  CHECK(serials.contains(4) && !serials.contains(2) && !serials.contains(10));
  Bytes cut = Bytes(record).first(record.size() - 1);
  CHECK_THROWS(asymmetry, Serials::take_from(cut));
}

}  // namespace
}  // namespace symmem::test

// Allocation and reclaim where the back end's own calls are collective.
//
// A release only marks an allocation pending. Before each allocation, and in collect(), every rank
// votes: which allocations it has released, which of those it does not want cached, which pool it
// is using, and whether it has room. All ranks read the same votes, so all free the same blocks in
// the same order, keep equal caches, and enter the back end together or not at all.
//
// A device may still have work queued on the blocks that a vote ends. If they only go to a cache, a
// fence on the device keeps that work ahead of the next tenant's. Otherwise all ranks drain theirs.
#include <algorithm>
#include <set>

#include "core/heap.hpp"

namespace symmem {
namespace {

using Reach = DeviceQueues::Reach;

constexpr std::uint64_t kNoPool = 0;
constexpr std::uint64_t kUnusedPool = ~std::uint64_t{0};

}  // namespace

/// What one rank sends before an allocation, or in `collect`.
struct Heap::Vote {
  /// What a vote says about the allocation that follows it.
  struct Ballot {
    std::uint64_t pad_size = 0;
    std::uint64_t pool = kNoPool;
    bool has_room = false;
    bool busy = false;
    Reach fence_offered = Reach::none;
    Reach fence_needed = Reach::own_rank;  ///< What this rank's released blocks need.
    /// How many released allocations the vote omits because a process outside the world holds them.
    std::uint32_t withheld = 0;

    [[nodiscard]] std::string text() const {
      const std::string pad = cat("with a signal pad of ", pad_size, " bytes, ");
      if (pool == kNoPool) return pad + "outside any MemPool";
      if (pool == kUnusedPool) return pad + "in a new MemPool";
      return cat(pad, "in the MemPool first used by allocation ", pool);
    }
  };

  Ballot ballot;
  Serials released;
  Serials uncached;  ///< The part of `released` not to cache. One rank's vote decides for all.
};

/// The combination of all ranks' votes, which is the same on every rank.
struct Heap::Tally {
  bool all_have_room = true;
  bool any_busy = false;
  bool any_withheld = false;
  Reach fence_offered = Reach::world;
  Reach fence_needed = Reach::own_rank;
  std::set<std::uint64_t> ending;
  std::set<std::uint64_t> uncached;

  [[nodiscard]] bool a_fence_will_do() const {
    return fence_offered >= fence_needed &&
           std::ranges::none_of(ending, [this](auto serial) { return uncached.contains(serial); });
  }
};

/// From a vote until its allocation is made, the caches must stay as the peers believe them to be.
/// A pool that another thread or the garbage collector empties meanwhile is emptied afterwards.
class Heap::FrozenPools {
 public:
  explicit FrozenPools(Heap& heap) : heap_(heap) {
    const Lock lock(heap_.mutex_);
    ++heap_.pools_frozen_;
  }
  FrozenPools(const FrozenPools&) = delete;
  FrozenPools& operator=(const FrozenPools&) = delete;
  ~FrozenPools() {
    const Lock lock(heap_.mutex_);
    --heap_.pools_frozen_;
    heap_.run_pending_pool_actions();
  }

 private:
  Heap& heap_;
};

void Heap::bind_world(const std::shared_ptr<Group>& world) {
  const Lock lock(mutex_);
  if (!world_) world_ = world;
  if (world_ == world) return;
  throw Error(ErrorKind::usage, "symmetric memory on ", device(),
              " belongs to an earlier world of ", world_->size(),
              " ranks: drop its tensors and call symmem.finalize() first");
}

bool Heap::bound_elsewhere(const Group& world) const {
  const Lock lock(mutex_);
  return world_ && world_.get() != &world;
}

Lease Heap::allocate(AllocationRequest request, const std::shared_ptr<Group>& world,
                     Caller& caller) {
  // The group's lock is held to the end, so that the back end's collectives keep the agreed order.
  Collective collective(*world, {.name = "empty", .nbytes = request.nbytes}, caller);
  const auto [backend, size] = collective.attempt([&] {
    bind_world(world);
    const Lock lock(mutex_);
    return std::pair(backend_, block_size(request));
  });

  const FrozenPools frozen(*this);
  Vote vote = own_vote(&request);
  try {
    make_room(size);
    vote.ballot.has_room = true;
  } catch (const Error&) {
    vote.ballot.has_room = false;  // The vote may yet free enough, or the pool have a block.
  }
  const Tally tally = agree(collective, vote, /*may_fence=*/request.pool != 0);

  Lock lock(mutex_);
  // The serial is used up even if the back end then fails, so that all ranks' serials stay equal.
  const std::uint64_t serial = ++last_serial_;
  std::optional<Block> block = reuse(request.pool, size);
  if (!block) {
    lock.unlock();
    const auto explained = [&](const Error& cause) {
      const Lock reading(mutex_);
      return out_of_memory(request, cause);
    };
    if (!tally.all_have_room || tally.any_busy) {
      try {
        make_room(size);
        if (tally.any_busy) backend->queues()->drain(caller);
      } catch (const Error& cause) {
        collective.refuse(explained(cause));
      }
      collective.round();
    }
    caller.will_block();
    try {
      block = backend->reserve(size);
    } catch (const Error& cause) {
      throw explained(cause);
    }
    lock.lock();
  }

  Cache* cache = cache_of(request.pool);
  Allocation& allocation = adopt(std::move(request), *block);
  allocation.serial = serial;
  by_serial_.emplace(allocation.serial, &allocation);
  if (cache && cache->serial == 0) cache->serial = allocation.serial;
  return {*this, allocation};
}

void Heap::collect(const std::shared_ptr<Group>& world, Caller& caller) {
  Collective collective(*world, {.name = "collect", .mode = device_type()}, caller);
  if (const auto current = options(); current && current->collective) {
    collective.attempt([&] { bind_world(world); });
  }
  {
    // Where allocation is local the vote is empty, and its round just says that all are here.
    const FrozenPools frozen(*this);
    // A rank that voted early may have withheld a block for a child that let go before the child's
    // own parent came to vote. All ranks are here now, so a second vote is up to date.
    if (agree(collective, own_vote(nullptr), /*may_fence=*/false).any_withheld)
      agree(collective, own_vote(nullptr), /*may_fence=*/false);
  }  // The destructor of `frozen` also reclaims what the peers have released.
  collective.round();
}

void Heap::make_room(std::size_t size) {
  Lock lock(mutex_);
  open_backend();
  check_limit(size);
  const std::shared_ptr<Backend> backend = backend_;
  lock.unlock();
  backend->make_room(size);
}

Heap::Vote Heap::own_vote(const AllocationRequest* request) {
  const Lock lock(mutex_);
  Vote vote;
  if (request) {
    vote.ballot.pad_size = request->pad_size;
    if (const Cache* cache = cache_of(request->pool)) {
      vote.ballot.pool = cache->serial == 0 ? kUnusedPool : cache->serial;
    }
  }
  if (!options_.collective) return vote;
  if (ForkSupport* fork_support = backend_ ? backend_->fork_support() : nullptr)
    fork_support->notice_exits();
  std::vector<std::uint64_t> released;
  std::vector<std::uint64_t> uncached;
  for (const Allocation* pending : pending_) {
    if (!pending->pins.empty()) continue;
    if (held_outside_the_world(*pending)) {
      ++vote.ballot.withheld;
      continue;
    }
    released.push_back(pending->serial);
    if (pending->was_shared) vote.ballot.fence_needed = Reach::world;
    if (pending->pool == 0) uncached.push_back(pending->serial);
  }
  vote.released = Serials(std::move(released));
  vote.uncached = Serials(std::move(uncached));
  return vote;
}

/// Exchanges votes and carries out their result.
Heap::Tally Heap::agree(Collective& collective, const Vote& own, bool may_fence) {
  const std::shared_ptr<Backend> backend = this->backend();
  DeviceQueues* const queues = backend ? backend->queues() : nullptr;
  Vote::Ballot cast = own.ballot;
  cast.busy = queues && queues->busy();
  cast.fence_offered = queues && may_fence ? queues->reach() : Reach::none;

  std::vector<std::byte> sets;
  own.released.append_to(sets);
  own.uncached.append_to(sets);
  std::vector<Vote> votes;
  for (Bytes record : collective.round(bytes_of(cast), sets)) {
    const auto ballot = take<Vote::Ballot>(record);
    if (ballot.pad_size != cast.pad_size || ballot.pool != cast.pool) {
      collective.disagree("ranks made different allocations", cast.text());
    }
    votes.push_back({ballot, Serials::take_from(record), Serials::take_from(record)});
  }
  Tally tally = count(own, std::move(votes));

  if (queues && !tally.ending.empty()) {
    tally.any_busy = tally.a_fence_will_do();  // A fence leaves devices busy; a drain does not.
    if (tally.any_busy) {
      collective.or_poison([&] { queues->fence(tally.fence_needed, collective.caller()); });
    } else {
      collective.attempt([&] { queues->drain(collective.caller()); });
      collective.round();
    }
  }
  const std::vector<Block> blocks = apply(tally);
  if (!blocks.empty()) collective.caller().will_block();
  for (const Block& block : blocks) backend->free(block);
  return tally;
}

/// Combines the votes, and finds the allocations that end because all ranks have released them.
Heap::Tally Heap::count(const Vote& own, std::vector<Vote> votes) {
  Tally tally;
  std::vector<std::uint64_t> released_by_all = own.released.list();
  for (const Vote* previous = nullptr; const Vote& vote : votes) {
    tally.all_have_room &= vote.ballot.has_room;
    tally.any_busy |= vote.ballot.busy;
    tally.any_withheld |= vote.ballot.withheld != 0;
    tally.fence_offered = std::min(tally.fence_offered, vote.ballot.fence_offered);
    tally.fence_needed = std::max(tally.fence_needed, vote.ballot.fence_needed);
    // Most ranks vote as the previous one did, which adds nothing.
    if (previous && vote.released == previous->released && vote.uncached == previous->uncached) {
      continue;
    }
    previous = &vote;
    std::erase_if(released_by_all, [&](auto serial) { return !vote.released.contains(serial); });
    for (const std::uint64_t serial : vote.uncached.list()) tally.uncached.insert(serial);
  }

  const Lock lock(mutex_);
  if (!options_.collective) return tally;
  released_by_rank_.clear();
  for (Vote& vote : votes) released_by_rank_.push_back(std::move(vote.released));

  tally.ending.insert(released_by_all.begin(), released_by_all.end());
  for (const std::uint64_t serial : tally.uncached) {
    // Emptying a pool is local, so other ranks may still have this one in their caches.
    const auto known = by_serial_.find(serial);
    if (known != by_serial_.end() && known->second->was_cached) tally.ending.insert(serial);
  }
  return tally;
}

/// Returns the blocks to free, in the order in which every rank will free them.
std::vector<Block> Heap::apply(const Tally& tally) {
  const Lock lock(mutex_);
  std::erase_if(pending_,
                [&](Allocation* pending) { return tally.ending.contains(pending->serial); });
  std::vector<Block> blocks;
  for (const std::uint64_t serial : tally.ending) {
    Allocation& allocation = *by_serial_.at(serial);
    if (tally.uncached.contains(serial)) {
      if (allocation.state == State::cached) cache_of(allocation.pool)->erase(allocation);
      allocation.pool = 0;
    }
    if (const std::optional<Block> block = reclaim(allocation)) blocks.push_back(*block);
  }
  return blocks;
}

}  // namespace symmem

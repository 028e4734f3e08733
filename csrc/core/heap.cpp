// A heap's life, local allocation, release and reclaim.
#include "core/heap.hpp"

#include <algorithm>

namespace symmem {
namespace {

/// A sweep checks every pending allocation. Allocating starts one only so often that each
/// allocation pays for this many checks, on average.
constexpr std::size_t kSweepBudget = 16;
constexpr std::chrono::microseconds kLivenessPollInterval{100};
constexpr std::chrono::milliseconds kChildrenPollInterval{10};
constexpr int kRetriesAtTheLimit = 1000;
constexpr std::chrono::milliseconds kRetryInterval{1};

// Relaxed: the numbers only have to be unique.
std::atomic<AllocationId> last_allocation_id{0};
std::atomic<PoolId> last_pool_id{0};

}  // namespace

Lease::~Lease() {
  rendezvous_.reset();  // A mapping must not outlive its back end, which may close after this.
  if (allocation_) heap_->end_lease(*allocation_);
}

Pin::Pin(const Lease& lease, PinRecord record)
    : heap_(&lease.heap()), id_(lease->id), record_(record) {
  const Heap::Lock lock(heap_->mutex_);
  Allocation& allocation = *heap_->registry_.find(id_);
  allocation.pins.push_back(record);
  allocation.was_lent |= record.holder == PinRecord::HolderKind::message;
}

Pin::~Pin() {
  if (!heap_ || heap_->inherited()) return;
  const Heap::Lock lock(heap_->mutex_);
  Allocation* allocation = heap_->registry_.find(id_);
  if (!allocation) return;
  allocation->pins.erase(std::ranges::find(allocation->pins, record_));
  if (allocation->state != State::pending) return;
  heap_->release(*allocation);
  if (!heap_->options_.collective && heap_->reclaim_if_unreachable(*allocation)) {
    std::erase(heap_->pending_, allocation);
  }
}

bool Pin::covers(const void* address) const {
  if (heap_->inherited()) return false;
  const Heap::Lock lock(heap_->mutex_);
  const Allocation* found = heap_->registry_.find_at(static_cast<const std::byte*>(address));
  return found && found->id == id_;
}

void Heap::open(std::shared_ptr<Backend> backend, const HeapOptions& options) {
  if (backend->fork_support() && !fork_hooks_) watch_forks();
  const Lock lock(mutex_);
  if (backend_) throw Error(ErrorKind::usage, "symmem is already initialised on ", device());
  backend_ = std::move(backend);
  options_ = options;
}

void Heap::close(bool together) {
  Lock lock(mutex_);
  if (!backend_) return;
  check_nothing_active();
  if (ForkSupport* fork_support = backend_->fork_support()) {
    fork_support->abandon_blocks();
    fork_support->notice_exits();
  }
  const std::vector<Block> blocks = remove_all(together || !options_.collective);
  registry_.reset_peaks();
  const std::shared_ptr<Group> world = std::move(world_);
  const std::shared_ptr<Backend> backend = std::move(backend_);
  lock.unlock();
  for (const Block& block : blocks) backend->free(block);
  if (together) backend->shut_down();
}

void Heap::check_nothing_active() const {
  if (std::ranges::count(registry_.all(), State::active, &Allocation::state) == 0) return;
  throw Error(ErrorKind::in_use, "symmetric memory is still active on ", device());
}

/// Ends every allocation, and returns the blocks that are to be freed.
std::vector<Block> Heap::remove_all(bool may_free) {
  std::vector<Block> blocks;
  // Ids rise with serials, so all ranks of a collective heap free in the same order.
  for (Allocation* allocation : registry_.all()) {
    backend_->release(allocation->block, /*keep=*/false);
    // A block that a peer still holds is not freed here. The last holder returns its pages.
    const bool ours = may_free && backend_->unreachable(allocation->block);
    const Block block = registry_.remove(*allocation);
    if (ours) blocks.push_back(block);
  }
  pending_.clear();
  by_serial_.clear();
  released_by_rank_.clear();
  last_serial_ = 0;
  for (auto& [pool, cache] : caches_) cache = Cache{};
  return blocks;
}

std::optional<HeapOptions> Heap::options() const {
  if (inherited()) return std::nullopt;
  const Lock lock(mutex_);
  return backend_ ? std::optional(options_) : std::nullopt;
}

std::shared_ptr<Backend> Heap::backend() const {
  const Lock lock(mutex_);
  return backend_;
}

Backend& Heap::open_backend() const {
  if (!backend_) throw Error(ErrorKind::usage, "symmem has been finalized on ", device());
  return *backend_;
}

Lease Heap::allocate(AllocationRequest request, Caller& caller) {
  Lock lock(mutex_);
  if (options_.collective) {
    throw Error(ErrorKind::usage, "allocating on ", device(), " is collective");
  }
  if (!pending_.empty() && ++allocations_since_sweep_ * kSweepBudget >= pending_.size()) {
    poll_liveness();
    reclaim_unreachable();
  }

  const std::size_t size = block_size(request);
  std::optional<Block> block = reuse(request.pool, size);
  // If only pending blocks are in the way, wait a little. In a loop that runs near the limit, a
  // slower peer is usually about to release the previous step's tensors.
  for (int retry = 0; !block && retry < kRetriesAtTheLimit && fits_but_for_pending(size); ++retry) {
    if (retry != 0) {
      lock.unlock();
      caller.will_block();
      caller.check_interrupt();
      std::this_thread::sleep_for(kRetryInterval);
      lock.lock();
    }
    sweep();
    block = reuse(request.pool, size);
  }
  Backend& backend = open_backend();
  if (!block) {
    try {
      check_limit(size);
      backend.make_room(size);
      block = backend.reserve(size);
    } catch (const Error& cause) {
      sweep();  // The report must not count blocks that peers have released by now.
      throw out_of_memory(request, cause);
    }
  }
  try {
    return {*this, adopt(std::move(request), *block)};
  } catch (...) {
    backend.free(*block);
    throw;
  }
}

std::size_t Heap::block_size(const AllocationRequest& request) const {
  if (request.nbytes > AllocationRequest::kMaxBytes ||
      request.pad_size > AllocationRequest::kMaxBytes) {
    throw Error(ErrorKind::out_of_memory, "no machine holds ", bytes_text(request.nbytes));
  }
  // Never empty, so that even an allocation with no elements and no pad has its own address.
  const std::size_t pad = std::max<std::size_t>(request.pad_size, 1);
  return round_up(round_up(request.nbytes, Allocation::kAlignment) + pad, open_backend().granule());
}

bool Heap::fits_but_for_pending(std::size_t size) const noexcept {
  const std::size_t room = options_.limit - registry_.block_bytes();
  return size > room && size - room <= registry_.stats().pending_bytes;
}

void Heap::check_limit(std::size_t size) const {
  if (size <= options_.limit - registry_.block_bytes()) return;
  throw Error(ErrorKind::out_of_memory, "the heap limit is ", bytes_text(options_.limit),
              " (see SYMMEM_HEAP_LIMIT)");
}

Cache* Heap::cache_of(PoolId pool) noexcept {
  if (pool == 0) return nullptr;
  const auto found = caches_.find(pool);
  return found == caches_.end() ? nullptr : &found->second;
}

std::optional<Block> Heap::reuse(PoolId pool, std::size_t size) noexcept {
  Cache* cache = cache_of(pool);
  Allocation* previous = cache ? cache->take(size) : nullptr;
  if (!previous) return std::nullopt;
  if (options_.collective) by_serial_.erase(previous->serial);
  return registry_.remove(*previous);
}

Allocation& Heap::adopt(AllocationRequest&& request, const Block& block) {
  // A release must not allocate memory, so room in pending_ for every allocation is made here.
  if (const std::size_t needed = registry_.size() + 1; pending_.capacity() < needed) {
    pending_.reserve(2 * needed);
  }
  return registry_.add(std::unique_ptr<Allocation>(new Allocation{
      .id = last_allocation_id.fetch_add(1, std::memory_order_relaxed) + 1,
      .nbytes = request.nbytes,
      .pad_size = request.pad_size,
      .internal = request.internal,
      .origin = std::move(request.origin),
      .block = block,
      .pool = request.pool,
  }));
}

Lease Heap::lease(AllocationId id) {
  if (inherited()) return {};
  const Lock lock(mutex_);
  return lease_if_active(registry_.find(id));
}

Lease Heap::lease_at(const void* address) {
  if (inherited()) return {};
  const Lock lock(mutex_);
  return lease_if_active(registry_.find_at(static_cast<const std::byte*>(address)));
}

Lease Heap::lease_if_active(Allocation* allocation) {
  if (!allocation || allocation->state != State::active) return {};
  return {*this, *allocation};
}

void Heap::end_lease(Allocation& allocation) noexcept {
  if (inherited()) return end_inherited_lease(allocation);
  const Lock lock(mutex_);
  if (--allocation.leases != 0) return;

  registry_.move_to(State::pending, allocation);
  if (!cache_of(allocation.pool)) allocation.pool = 0;
  if (allocation.was_shared) poll_liveness();
  // Release our own block before dropping our holds on the peers' blocks. A peer that sees our hold
  // gone then knows that it can be the last holder of ours, and return its pages.
  release(allocation);
  for (const auto& rendezvous : allocation.rendezvous) rendezvous->mapping->let_go();
  if (options_.collective || !reclaim_if_unreachable(allocation)) pending_.push_back(&allocation);
}

bool Heap::is_being_sent(const Allocation& allocation) noexcept {
  return std::ranges::count(allocation.pins, PinRecord::HolderKind::message, &PinRecord::holder) !=
         0;
}

/// Tells the back end of a release, unless a process that was sent the block has yet to hold it.
void Heap::release(Allocation& pending) noexcept {
  if (!is_being_sent(pending)) backend_->release(pending.block, keeps(pending));
}

bool Heap::keeps(const Allocation& allocation) const noexcept {
  return options_.collective || allocation.pool != 0 || !allocation.pins.empty();
}

/// Ends a pending allocation that no rank can reach. Returns the block if it is to be freed.
std::optional<Block> Heap::reclaim(Allocation& allocation) noexcept {
  if (Cache* cache = cache_of(allocation.pool); cache && cache->put(allocation)) {
    allocation.rendezvous.clear();
    allocation.was_cached = true;
    allocation.block.zeroed = false;
    backend_->recycle(allocation.block);
    registry_.move_to(State::cached, allocation);
    return std::nullopt;
  }
  if (options_.collective) by_serial_.erase(allocation.serial);
  return registry_.remove(allocation);
}

bool Heap::reclaim_if_unreachable(Allocation& allocation) noexcept {
  if (!allocation.pins.empty() || !backend_->unreachable(allocation.block)) return false;
  if (const std::optional<Block> block = reclaim(allocation)) backend_->free(*block);
  return true;
}

void Heap::sweep() noexcept {
  if (!backend_) return;
  backend_->notice_deaths();
  if (ForkSupport* fork_support = backend_->fork_support()) fork_support->notice_exits();
  if (!options_.collective) reclaim_unreachable();
}

/// Looking for deaths takes a system call, and one more for each forked child, which a tight loop
/// should not pay every time.
void Heap::poll_liveness() noexcept {
  const Clock::time_point now = Clock::now();
  if (now - last_liveness_poll_ < kLivenessPollInterval) return;
  last_liveness_poll_ = now;
  backend_->notice_deaths();
  if (now - last_children_poll_ < kChildrenPollInterval) return;
  last_children_poll_ = now;
  if (ForkSupport* fork_support = backend_->fork_support()) fork_support->notice_exits();
}

void Heap::reclaim_unreachable() noexcept {
  allocations_since_sweep_ = 0;
  std::erase_if(pending_, [this](Allocation* pending) { return reclaim_if_unreachable(*pending); });
}

PoolId Heap::add_pool() {
  const Lock lock(mutex_);
  const PoolId pool = last_pool_id.fetch_add(1, std::memory_order_relaxed) + 1;
  caches_.try_emplace(pool);
  return pool;
}

void Heap::empty_pool(PoolId pool, Cache::PendingAction action) noexcept {
  if (inherited()) return;
  const Lock lock(mutex_);
  if (Cache* cache = cache_of(pool)) cache->pending_action = action;
  run_pending_pool_actions();
}

void Heap::run_pending_pool_actions() noexcept {
  if (pools_frozen_ != 0) return;
  for (auto entry = caches_.begin(); entry != caches_.end();) {
    auto& [pool, cache] = *entry;
    const Cache::PendingAction action =
        std::exchange(cache.pending_action, Cache::PendingAction::none);
    if (action != Cache::PendingAction::none) {
      // A cached block goes back to pending, without its pool, and leaves as any other does.
      cache.drain([this](Allocation& cached) {
        registry_.move_to(State::pending, cached);
        pending_.push_back(&cached);
      });
      for (Allocation* pending : pending_) {
        if (pending->pool != pool) continue;
        pending->pool = 0;
        release(*pending);
      }
    }
    entry = action == Cache::PendingAction::drop ? caches_.erase(entry) : std::next(entry);
  }
  sweep();
}

}  // namespace symmem

// The ownership rules, once, for every back end. docs/ownership.md states them in full.
//
//            last lease ends             every sharer has released
//   active ───────────────────▶ pending ───────────────────────────▶ freed
//                                            └── from a MemPool ───▶ cached
//
// A heap learns that every sharer has released in one of two ways. Where allocation is local, it
// asks the back end (heap.cpp). Where it is collective, the ranks vote (heap_agreement.cpp). Both
// end in `reclaim`.
#pragma once

#include <limits>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "core/collective.hpp"
#include "core/lease.hpp"
#include "core/pool.hpp"
#include "core/registry.hpp"
#include "core/serials.hpp"

namespace symmem {

struct HeapOptions {
  std::size_t limit = std::numeric_limits<std::size_t>::max();  ///< For the sum of all blocks.
  Seconds timeout{600};
  bool collective = false;  ///< Whether blocks are reserved and freed by agreement of the world.
};

struct AllocationRequest {
  /// Larger sizes are refused before any arithmetic could overflow.
  static constexpr std::size_t kMaxBytes = std::size_t{1} << 62U;

  std::size_t nbytes = 0;
  std::size_t pad_size = 0;
  PoolId pool = 0;
  bool internal = false;
  Origin origin{};
};

/// A copy of what is known about an allocation. It keeps nothing alive.
struct Snapshot {
  AllocationId id;
  State state;
  std::size_t nbytes;
  const std::byte* address;
  std::size_t leases;
  PoolId pool;
  Origin origin;
  std::vector<int> holders;  ///< The world's ranks known to hold it, if it is pending.
  std::vector<PinRecord> pins;
  bool was_lent;              ///< It was sent to a process in no group, by its owner or by another.
  std::vector<int> children;  ///< If pending, the forked children that hold it, by process id.
  bool only_children;         ///< Whether those children are all that holds it.
};

/// An address in this rank's symmetric memory, with all that a one-sided call needs to know of it.
struct SymmetricAddress {
  Lease lease;             ///< Empty if the address is in no active allocation.
  std::size_t offset = 0;  ///< Bytes from the allocation's start, perhaps into the pad.
  const Rendezvous* rendezvous = nullptr;
  Seconds timeout{};
};

/// An address in any rank's counterpart of an active allocation, as this rank has it mapped.
struct Counterpart {
  Lease lease;  ///< The lease is on this rank's own allocation.
  const Rendezvous* rendezvous;
  std::size_t rank;    ///< The counterpart's owner, as a rank of the rendezvous's group.
  std::size_t offset;  ///< Bytes from the counterpart's start, perhaps into the pad.
};

/// One device's symmetric memory on this rank. It must outlive its leases and pools, and may be
/// opened and closed any number of times. Thread-safe. Its mutex is never held while waiting for a
/// peer or calling a Caller, which is why a release can come from anywhere.
class Heap {
 public:
  explicit Heap(std::string device) : registry_(std::move(device)) {}

  [[nodiscard]] const std::string& device() const noexcept { return registry_.device(); }
  [[nodiscard]] std::string_view device_type() const noexcept {
    return std::string_view(device()).substr(0, device().find(':'));
  }
  [[nodiscard]] bool inherited() const noexcept { return fork_guard_.inherited(); }

  void open(std::shared_ptr<Backend> backend, const HeapOptions& options);

  /// Frees everything, or throws `in_use` if an allocation is active. Pass `together` only when all
  /// ranks do, after `collect`. Without it, the heap makes no call that may be collective.
  void close(bool together);

  /// Both results are empty while the heap is closed.
  [[nodiscard]] std::optional<HeapOptions> options() const;
  [[nodiscard]] std::shared_ptr<Backend> backend() const;

  /// Ties a collective heap to its world until it is closed; throws if it has another. The first
  /// allocation does this too.
  void bind_world(const std::shared_ptr<Group>& world);
  [[nodiscard]] bool bound_elsewhere(const Group& world) const;

  /// Allocates without communicating; not for a collective heap. If only pending blocks stand
  /// between the request and the limit, their sharers get a second to release them.
  Lease allocate(AllocationRequest request, Caller& caller);

  /// Allocates in a collective heap, together with all ranks of `world`.
  Lease allocate(AllocationRequest request, const std::shared_ptr<Group>& world, Caller& caller);

  /// Collective. Reclaims, on every rank, what all sharers had released.
  void collect(const std::shared_ptr<Group>& world, Caller& caller);

  /// These return a new lease, or an empty one if there is no such active allocation.
  Lease lease(AllocationId id);
  Lease lease_at(const void* address);

  /// Finds the allocation at `address` and its rendezvous in `group`, or its first if `group` is
  /// null. One call does both, because taking the mutex is much of what a signal costs.
  SymmetricAddress place_of(const void* address, const Group* group);

  /// Searches every rendezvous, so only diagnostics use it. The end of the data counts as inside.
  std::optional<Counterpart> counterpart_at(const void* address);

  /// Returns the site of a released allocation that was at `address`, if that is remembered.
  [[nodiscard]] const char* released_at(const void* address) const;

  /// The allocation's rendezvous in `group`, or null. Keep it no longer than the lease.
  std::shared_ptr<const Rendezvous> find_rendezvous(const Lease& lease, const Group& group) const;

  /// The allocation's rendezvous in every group. Keep them no longer than the lease.
  std::vector<std::shared_ptr<const Rendezvous>> all_rendezvous(const Lease& lease) const;

  /// Joins an allocation with its counterparts. Only the first call for a group is collective.
  std::shared_ptr<const Rendezvous> rendezvous(const Lease& lease,
                                               const std::shared_ptr<Group>& group, Caller& caller);

  /// Local. Returns the key with which peers can reach the allocation's block. The key alone makes
  /// nobody a sharer.
  RemoteKey remote_key(const Lease& lease);

  /// As `remote_key`, for a collective whose peers hold the block during that one call. The call
  /// keeps the Exposure until they have finished.
  std::pair<RemoteKey, std::shared_ptr<Exposure>> expose(const Lease& lease);

  /// Notes that a group uses a signal channel, and returns the group. Throws if the channel is
  /// outside the pad, or overlaps one that another group uses.
  std::shared_ptr<Group> claim_channel(const Lease& lease, const Rendezvous& rendezvous,
                                       std::int64_t channel);

  /// Ends every rendezvous in `group`, or in all closed groups if that is null. Its handles go
  /// stale, waits on it fail, and the peers' blocks are let go once no view of them is left.
  void retire_rendezvous(const Group* group);

  /// Throws `in_use` if a retired rendezvous still has a peer view that no longer shows the peer's
  /// tensor, or any peer view at all if `blocks_may_move`.
  void check_old_views(bool blocks_may_move) const;

  /// Puts all blocks out of the reach of the `excluded` processes, which may never release them.
  /// Those that are `staying` in another group lose only the blocks that the old group has used.
  /// Addresses and contents stay. Throws `in_use` if that would cut another sharer off.
  void revoke(SharerSet excluded, SharerSet staying);

  /// Frees all of a collective heap's blocks without a vote, so that it can serve another world.
  /// The back end's `free` must be local, and no rank may have an active allocation.
  void leave_world();

  [[nodiscard]] std::size_t active_allocations() const;

  /// Both first reclaim what they can without communicating. `snapshot` leaves out the library's
  /// internal allocations.
  Stats stats();
  std::vector<Snapshot> snapshot();
  [[nodiscard]] Snapshot snapshot_of(const Lease& lease) const;

  void reset_peaks();

  /// Adds memory that is no block, such as a group's workspace, to `internal_bytes`. It does not
  /// count against the limit. Pass a negative number to take it off again.
  void add_overhead(std::ptrdiff_t bytes) noexcept;

 private:
  friend class Lease;
  friend class MemPool;
  friend class Pin;
  using Lock = std::unique_lock<std::mutex>;
  struct Vote;
  struct Tally;
  class FrozenPools;

  // heap.cpp. All but the first three need the mutex.
  void end_lease(Allocation& allocation) noexcept;
  PoolId add_pool();
  void empty_pool(PoolId pool, Cache::PendingAction action) noexcept;
  void run_pending_pool_actions() noexcept;
  void check_nothing_active() const;
  std::vector<Block> remove_all(bool may_free);
  Backend& open_backend() const;
  std::size_t block_size(const AllocationRequest& request) const;
  bool fits_but_for_pending(std::size_t size) const noexcept;
  void check_limit(std::size_t size) const;
  Cache* cache_of(PoolId pool) noexcept;
  std::optional<Block> reuse(PoolId pool, std::size_t size) noexcept;
  Allocation& adopt(AllocationRequest&& request, const Block& block);
  Lease lease_if_active(Allocation* allocation);
  static bool is_being_sent(const Allocation& allocation) noexcept;
  void release(Allocation& pending) noexcept;
  bool keeps(const Allocation& allocation) const noexcept;
  std::optional<Block> reclaim(Allocation& allocation) noexcept;
  bool reclaim_if_unreachable(Allocation& allocation) noexcept;
  void sweep() noexcept;
  void poll_liveness() noexcept;
  void reclaim_unreachable() noexcept;

  // heap_rendezvous.cpp. It needs the mutex.
  RemoteKey share(Allocation& allocation);

  // heap_recovery.cpp. It needs the mutex.
  bool is_shared_elsewhere(const Allocation& allocation, SharerSet left_out) const;

  // heap_forks.cpp. The last two need the mutex.
  void watch_forks();
  void end_inherited_lease(Allocation& allocation) noexcept;
  ForkSupport::Holders outside_holders(const Allocation& allocation) const;
  bool held_outside_the_world(const Allocation& allocation) const;

  // heap_reports.cpp. These need the mutex.
  Error out_of_memory(const AllocationRequest& request, const Error& cause) const;
  Snapshot describe(const Allocation& allocation) const;
  std::vector<int> holders(const Allocation& pending) const;

  // heap_agreement.cpp. These take the mutex themselves.
  void make_room(std::size_t size);
  Vote own_vote(const AllocationRequest* request);
  Tally agree(Collective& collective, const Vote& own, bool may_fence);
  Tally count(const Vote& own, std::vector<Vote> votes);
  std::vector<Block> apply(const Tally& tally);

  ForkGuard fork_guard_;
  mutable std::mutex mutex_;
  std::shared_ptr<Backend> backend_;  // Only calls that work outside the mutex share it.
  HeapOptions options_;
  Registry registry_;
  std::vector<Allocation*> pending_;
  std::size_t allocations_since_sweep_ = 0;
  Clock::time_point last_liveness_poll_;
  Clock::time_point last_children_poll_;
  std::unordered_map<PoolId, Cache> caches_;

  // Only a collective heap uses these.
  std::shared_ptr<Group> world_;
  std::uint64_t last_serial_ = 0;
  std::unordered_map<std::uint64_t, Allocation*> by_serial_;
  std::vector<Serials> released_by_rank_;  // What each rank had released at the last vote.
  std::size_t pools_frozen_ = 0;

  // The first back end with ForkSupport sets this. It is last, so no hook runs on a dying heap.
  std::optional<ForkHooks> fork_hooks_;
};

}  // namespace symmem

// What a heap tells its user: figures, snapshots, and why it is out of memory.
#include <algorithm>

#include "core/heap.hpp"

namespace symmem {

Error Heap::out_of_memory(const AllocationRequest& request, const Error& cause) const {
  if (cause.kind() != ErrorKind::out_of_memory) return cause;
  constexpr std::size_t kSitesInOutOfMemory = 5;
  struct SiteUsage {
    std::string_view site;
    std::size_t bytes = 0;
    std::size_t count = 0;
  };
  std::unordered_map<std::string_view, SiteUsage> by_site;
  for (const Allocation* allocation : registry_.all()) {
    if (allocation->internal || allocation->state == State::cached) continue;
    SiteUsage& usage = by_site[allocation->origin.site];
    usage = {allocation->origin.site, usage.bytes + allocation->nbytes, usage.count + 1};
  }
  std::vector<SiteUsage> largest;
  largest.reserve(by_site.size());
  for (const auto& [site, usage] : by_site) largest.push_back(usage);
  std::ranges::sort(largest, std::greater{}, &SiteUsage::bytes);
  largest.resize(std::min(largest.size(), kSitesInOutOfMemory));

  const Stats& stats = registry_.stats();
  std::string text = cat(
      "cannot allocate ", bytes_text(request.nbytes), " on ", device(), " at ", request.origin.site,
      ": ", cause.what(), ". This rank has ", bytes_text(stats.active_bytes), " active, ",
      bytes_text(stats.pending_bytes), " pending on peers or forked children and ",
      bytes_text(stats.cached_bytes), " cached in MemPools.");
  if (!largest.empty()) text += " Largest holders:";
  for (const auto& [site, bytes, count] : largest)
    text += cat("\n    ", bytes_text(bytes), " in ", count, " from ", site);
  return Error(ErrorKind::out_of_memory, text);
}

std::size_t Heap::active_allocations() const {
  if (inherited()) return 0;
  const Lock lock(mutex_);
  return registry_.stats().active_allocations;
}

Stats Heap::stats() {
  if (inherited()) return {};
  const Lock lock(mutex_);
  sweep();
  Stats stats = registry_.stats();
  stats.heap_bytes = registry_.overhead() + (backend_ ? backend_->heap_bytes() : 0);
  return stats;
}

void Heap::add_overhead(std::ptrdiff_t bytes) noexcept {
  if (inherited()) return;
  const Lock lock(mutex_);
  registry_.add_overhead(bytes);
}

const char* Heap::released_at(const void* address) const {
  if (inherited()) return nullptr;
  const Lock lock(mutex_);
  return registry_.released_at(static_cast<const std::byte*>(address));
}

void Heap::reset_peaks() {
  const Lock lock(mutex_);
  sweep();
  registry_.reset_peaks();
}

std::vector<int> Heap::holders(const Allocation& pending) const {
  std::vector<int> ranks;
  if (pending.state != State::pending || pending.was_cached) return ranks;
  if (world_ && !released_by_rank_.empty() &&
      released_by_rank_[static_cast<std::size_t>(world_->rank())].contains(pending.serial)) {
    for (int rank = 0; const Serials& released : released_by_rank_) {
      if (!released.contains(pending.serial)) ranks.push_back(rank);
      ++rank;
    }
    return ranks;
  }
  for (const auto& rendezvous : pending.rendezvous) {
    for (const int rank : rendezvous->mapping->holders()) {
      ranks.push_back(rendezvous->group->world_rank(rank));
    }
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

std::vector<Snapshot> Heap::snapshot() {
  if (inherited()) return {};
  const Lock lock(mutex_);
  sweep();
  std::vector<Snapshot> snapshots;
  for (const Allocation* allocation : registry_.all()) {
    if (!allocation->internal) snapshots.push_back(describe(*allocation));
  }
  return snapshots;
}

Snapshot Heap::snapshot_of(const Lease& lease) const {
  const Lock lock(mutex_);
  return describe(*lease.allocation_);
}

Snapshot Heap::describe(const Allocation& allocation) const {
  const ForkSupport::Holders outside =
      allocation.state == State::pending ? outside_holders(allocation) : ForkSupport::Holders{};
  return {.id = allocation.id,
          .state = allocation.state,
          .nbytes = allocation.nbytes,
          .address = allocation.block.base,
          .leases = allocation.leases,
          .pool = allocation.pool,
          .origin = allocation.origin,
          .holders = holders(allocation),
          .pins = allocation.pins,
          .was_lent = allocation.was_lent || outside.passed_on,
          .children = outside.children,
          .only_children = !outside.children.empty() && !outside.passed_on &&
                           !outside.ranks_or_borrowers && allocation.pins.empty()};
}

}  // namespace symmem

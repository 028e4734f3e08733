// A forked child as a sharer of the allocations that it inherits.
//
// The child gets a copy of the heap, with every lease. It cannot allocate from that copy or take
// new leases, but it goes on counting the old ones, so it knows when it has dropped an allocation.
// The parent needs no record of its children: they show in the back end, like any other sharer.
#include <algorithm>

#include "core/heap.hpp"

namespace symmem {

void Heap::watch_forks() {
  const auto before = [this] {
    mutex_.lock();
    for (Allocation* allocation : registry_.all()) {
      if (allocation->leases == 0) continue;
      share(*allocation);
      backend_->fork_support()->hold_for_child(allocation->block);
    }
  };
  const auto after = [this](bool in_child) {
    if (backend_) backend_->fork_support()->after_fork(in_child);
    mutex_.unlock();
  };
  fork_hooks_.emplace(ForkHooks::Stage::heap, before, after);
}

void Heap::end_inherited_lease(Allocation& allocation) noexcept {
  if (!fork_hooks_) return;  // The mutex may be locked for ever, and the child holds nothing.
  const Lock lock(mutex_);
  if (--allocation.leases != 0) return;
  // The peers' blocks go first. In a collective heap, the hold on our own is what keeps this rank
  // from voting to free them all.
  for (const auto& rendezvous : allocation.rendezvous) rendezvous->mapping->let_go();
  backend_->fork_support()->drop_inherited(allocation.block);
}

ForkSupport::Holders Heap::outside_holders(const Allocation& allocation) const {
  const ForkSupport* fork_support = backend_->fork_support();
  return fork_support ? fork_support->holders(allocation.block) : ForkSupport::Holders{};
}

/// A peer may have voted before this rank's child passed that peer's block on. So this rank answers
/// for the counterparts too.
bool Heap::held_outside_the_world(const Allocation& allocation) const {
  const ForkSupport::Holders holders = outside_holders(allocation);
  return !holders.children.empty() || holders.passed_on ||
         std::ranges::any_of(allocation.rendezvous,
                             [](const auto& joined) { return joined->mapping->passed_on(); });
}

}  // namespace symmem

// What a heap does when the survivors of a group go on without some of its ranks.
//
// A tensor may outlive any number of groups, so it must not keep their mappings, nor their dead
// ranks' pages. And a rank that was only stalled can wake at any instruction, even in the middle of
// writing to our blocks. Nothing can take its addresses away, so the blocks move instead.
#include <algorithm>

#include "core/heap.hpp"

namespace symmem {

Error Rendezvous::retired_error() {
  return Error(ErrorKind::stale_handle,
               "the group of this rendezvous has been shrunk or reconfigured; call "
               "symmem.rendezvous again, in the new group");
}

void Rendezvous::check_current() const {
  if (retired) throw retired_error();
}

void Rendezvous::check_reaches(std::size_t rank) const {
  check_current();
  if (!mapping->revoked_by(rank)) return;
  throw Error(ErrorKind::peer_lost, "rank ", rank, " has shrunk or reconfigured the group without ",
              "rank ", group->rank(), ", which can no longer reach its memory");
}

void Heap::retire_rendezvous(const Group* group) {
  std::vector<std::shared_ptr<Rendezvous>> ending;  // These outlive the lock.
  const Lock lock(mutex_);
  for (Allocation* allocation : registry_.all()) {
    std::erase_if(allocation->retired, [](const auto& each) { return each.expired(); });
    std::erase_if(allocation->rendezvous, [&](const std::shared_ptr<Rendezvous>& joined) {
      if (group ? joined->group.get() != group : !joined->group->closed()) return false;
      ending.push_back(joined);
      allocation->retired.emplace_back(joined);
      allocation->pad_is_stale = true;
      joined->retired = true;
      return true;
    });
  }
}

void Heap::revoke(SharerSet excluded) {
  const Lock lock(mutex_);
  if (!backend_) return;
  const Allocation* immovable = nullptr;
  for (Allocation* allocation : registry_.all()) {
    // A process to which the tensor is being sent has yet to use its key.
    if (!is_being_sent(*allocation)) backend_->renew_key(allocation->block);
    if (!backend_->held_by(allocation->block, excluded)) continue;
    const bool has_contents = allocation->state == State::active || !allocation->pins.empty();
    if (has_contents && is_shared_elsewhere(*allocation)) {
      immovable = allocation;
    } else {
      backend_->move(allocation->block, excluded, has_contents);
    }
  }
  sweep();
  if (!immovable) return;
  throw Error(ErrorKind::in_use,
              "a rank that is left out is still running, and can write to the tensor allocated at ",
              immovable->origin.site,
              ". That cannot be moved out of its reach, because a forked child, another group or a "
              "process that was sent it shares it too. End that rank's process, and try again");
}

bool Heap::is_shared_elsewhere(const Allocation& allocation) const {
  const auto has_peers = [](const auto& joined) { return joined->group->size() > 1; };
  return allocation.was_lent || held_outside_the_world(allocation) ||
         std::ranges::any_of(allocation.rendezvous, has_peers);
}

void Heap::leave_world() {
  const Lock lock(mutex_);
  if (!backend_) return;
  check_nothing_active();
  backend_->notice_deaths();
  for (const Block& block : remove_all(/*may_free=*/true)) backend_->free(block);
  world_.reset();
}

}  // namespace symmem

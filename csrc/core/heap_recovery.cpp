// What a heap does when the survivors of a group go on without some of its ranks.
//
// A tensor may outlive any number of groups, so it must not keep their mappings, nor their dead
// ranks' pages. And a rank that was only stalled can wake at any instruction, even in the middle of
// writing to our blocks. Nothing can take its addresses away, so the blocks move instead.
#include <algorithm>

#include "core/heap.hpp"

namespace symmem {
namespace {

bool is_in_a_collective(const Allocation& allocation) {
  return allocation.exposure.use_count() > 1;
}

/// Whether a rank can reach the allocation through a group that has failed or has been replaced.
bool was_used_by_old_group(const Allocation& allocation) {
  return allocation.pad_is_stale || (allocation.exposure && allocation.exposure->cut_short);
}

bool is_revoked_by_any(const Mapping& mapping) {
  for (std::size_t rank = 0; rank < mapping.buffers.size(); ++rank) {
    if (mapping.revoked_by(rank)) return true;
  }
  return false;
}

}  // namespace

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

void Heap::check_old_views(bool blocks_may_move) const {
  std::vector<std::shared_ptr<const Rendezvous>> viewed;  // These outlive the lock.
  const Lock lock(mutex_);
  for (const Allocation* allocation : registry_.all()) {
    for (const auto& retired : allocation->retired) {
      const auto& joined = viewed.emplace_back(retired.lock());
      if (!joined || !(blocks_may_move || is_revoked_by_any(*joined->mapping))) continue;
      throw Error(ErrorKind::in_use, "a peer view of the tensor allocated at ",
                  allocation->origin.site,
                  ", or a handle of torch's, is left from the old group. It cannot follow the "
                  "peer's tensor, which moves out of the reach of a rank that is left out but "
                  "still running. Drop it, try again, and then take a new one");
    }
  }
}

void Heap::revoke(SharerSet excluded, SharerSet staying) {
  const Lock lock(mutex_);
  if (!backend_) return;
  backend_->notice_deaths();
  const SharerSet left_out{excluded.bits | staying.bits};
  const Allocation* immovable = nullptr;
  for (Allocation* allocation : registry_.all()) {
    Block& block = allocation->block;
    const bool was_used = was_used_by_old_group(*allocation);
    const SharerSet losing = was_used ? left_out : excluded;
    if (losing.bits == 0) continue;
    // The peers in another group's collective, and a process to which the tensor is being sent, may
    // have yet to use their keys.
    const bool is_busy = is_in_a_collective(*allocation);
    if (!is_busy && !is_being_sent(*allocation)) backend_->renew_key(block);
    if (!backend_->held_by(block, losing) && !(is_busy && was_used)) continue;
    const bool has_contents = allocation->state == State::active || !allocation->pins.empty();
    if (is_busy || is_shared_elsewhere(*allocation, left_out)) {
      if (has_contents) immovable = allocation;
      // A released block can do no harm by staying pending on a rank that is still a peer.
      if (has_contents || !backend_->held_by(block, excluded)) continue;
    }
    const bool is_whole = backend_->move(block, losing, has_contents);
    allocation->exposure.reset();
    if (is_whole) continue;
    throw Error(ErrorKind::usage, "the tensor allocated at ", allocation->origin.site,
                " was written while it was being moved out of the reach of a rank that is left "
                "out. If the writer was a thread of this process, some of its writes are lost: "
                "stop it, and write them again. Then repeat this call");
  }
  sweep();
  if (!immovable) return;
  throw Error(ErrorKind::in_use,
              "a rank that is left out is still running, and can write to the tensor allocated at ",
              immovable->origin.site,
              ". That cannot be moved out of its reach, because a forked child, another group or a "
              "process that was sent it shares it too. End that rank's process or drop the tensor, "
              "and try again");
}

bool Heap::is_shared_elsewhere(const Allocation& allocation, SharerSet left_out) const {
  const auto has_peers = [](const auto& joined) { return joined->group->size() > 1; };
  return allocation.was_lent || held_outside_the_world(allocation) ||
         backend_->held_by_others(allocation.block, left_out) ||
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

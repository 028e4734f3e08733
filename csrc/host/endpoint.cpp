#include "host/endpoint.hpp"

#include "core/error.hpp"

namespace symmem::host {

Endpoint::Endpoint()
    : id_(random_word() | 1U),
      holder_table_(SharedFile::create("symmem-heap", HolderTable::kBytes)) {
  holder_table_.set_occupant(HolderTable::kOwner, id_);
}

std::shared_ptr<Peer> Endpoint::attach(EndpointId id, int heap_fd, int liveness_pipe_fd) {
  const std::scoped_lock lock(mutex_);
  for (const auto& peer : peers_) {
    if (peer->id() == id) return peer;
  }
  // Slots are handed out round-robin, so that a vacated one stays unused as long as possible.
  for (Slot step = 1; step <= HolderTable::kSlots; ++step) {
    const Slot slot = (last_slot_ + step) % HolderTable::kSlots;
    if (holder_table_.occupant(slot) != 0) continue;
    peers_.push_back(std::make_shared<Peer>(id, slot, SharedFile(Descriptor::duplicate(heap_fd)),
                                            Descriptor::duplicate(liveness_pipe_fd)));
    holder_table_.set_occupant(slot, id);
    last_slot_ = slot;
    return peers_.back();
  }
  throw Error(ErrorKind::backend_unavailable, "at most ", HolderTable::kSlots,
              " processes on one host can share memory");
}

void Endpoint::notice_deaths() noexcept {
  if (inherited()) return;
  const std::scoped_lock lock(mutex_);
  std::array<int, HolderTable::kSlots> liveness_pipes{};
  std::size_t living = 0;
  for (const auto& peer : peers_) {
    if ((known_dead_ & bit(peer->slot())) == 0) liveness_pipes[living++] = peer->liveness_pipe();
  }
  try {
    if (LivenessPipe::any_broken({liveness_pipes.data(), living})) release_for_dead_peers();
  } catch (const std::bad_alloc&) {
    return;  // known_dead_ has not changed, so the next call tries again.
  }
  detach_unused_peers();
}

void Endpoint::release_for_dead_peers() {
  std::vector<const Peer*> dead;
  for (const auto& peer : peers_) {
    if (peer->dead()) dead.push_back(peer.get());
  }
  // Peers that died earlier are included: the one that just died may have held their blocks.
  for (const Peer* owner : dead) {
    SlotMask dead_slots = 0;
    for (const Peer* sharer : dead) {
      if (const auto slot = owner->holder_table().slot_of(sharer->id())) dead_slots |= bit(*slot);
    }
    owner->holder_table().return_pages_of_dead_owner(dead_slots);
  }
  for (const Peer* sharer : dead) {
    if (holder_table_.holds_anything(sharer->slot())) sharer->note_died_holding();
    holder_table_.drop_all(sharer->slot());
    known_dead_ |= bit(sharer->slot());
  }
}

void Endpoint::detach_unused_peers() noexcept {
  std::erase_if(peers_, [this](const std::shared_ptr<Peer>& peer) {
    // A peer that holds a block of ours must be watched, even if the group is gone.
    if (peer.use_count() > 1 || holder_table_.holds_anything(peer->slot())) return false;
    holder_table_.set_occupant(peer->slot(), 0);
    known_dead_ &= ~bit(peer->slot());
    return true;
  });
}

SlotMask Endpoint::slots_of_living(std::span<const EndpointId> ids) {
  const std::scoped_lock lock(mutex_);
  SlotMask slots = 0;
  for (const auto& peer : peers_) {
    if (std::ranges::count(ids, peer->id()) != 0 && !peer->dead()) slots |= bit(peer->slot());
  }
  return slots;
}

void Endpoint::notice_exits_of_children() noexcept {
  holder_table_.vacate_child_slots();
  const std::scoped_lock lock(mutex_);
  try {
    for (const auto& peer : peers_) {
      if ((known_dead_ & bit(peer->slot())) != 0 && peer->holder_table().vacate_child_slots())
        peer->holder_table().return_pages_of_dead_owner(0);
    }
  } catch (const std::bad_alloc&) {
    return;  // The pages go with the file.
  }
}

void Endpoint::before_fork() {
  mutex_.lock();
  for (const auto& peer : peers_) peer->lock_for_fork();
  for (const auto& peer : peers_) peer->hold_for_child();
}

void Endpoint::after_fork(bool in_child) noexcept {
  for (const auto& peer : peers_) peer->after_fork(in_child);
  mutex_.unlock();
}

void Endpoint::trim() noexcept {
  const std::scoped_lock lock(mutex_);
  for (const auto& peer : peers_) peer->trim();
}

}  // namespace symmem::host

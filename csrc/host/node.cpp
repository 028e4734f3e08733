#include "host/node.hpp"

#include "core/error.hpp"

namespace symmem::host {

Node::Node() : id_(random_word() | 1U), ledger_(SharedFile::create("symmem-heap", Ledger::kBytes)) {
  ledger_.set_seat(Ledger::kOwner, id_);
}

std::shared_ptr<Peer> Node::meet(NodeId id, int heap_fd, int lifeline_fd) {
  const std::scoped_lock lock(mutex_);
  for (const auto& peer : peers_) {
    if (peer->id() == id) return peer;
  }
  // Seats are taken in turn, so that a vacated one rests as long as possible.
  for (Seat step = 1; step <= Ledger::kSeats; ++step) {
    const Seat seat = (last_seat_ + step) % Ledger::kSeats;
    if (ledger_.seated(seat) != 0) continue;
    peers_.push_back(std::make_shared<Peer>(id, seat, SharedFile(Descriptor::duplicate(heap_fd)),
                                            Descriptor::duplicate(lifeline_fd)));
    ledger_.set_seat(seat, id);
    last_seat_ = seat;
    return peers_.back();
  }
  throw Error(ErrorKind::backend_unavailable, "at most ", Ledger::kSeats,
              " processes on one host can share memory");
}

void Node::notice_deaths() noexcept {
  if (inherited()) return;
  const std::scoped_lock lock(mutex_);
  std::array<int, Ledger::kSeats> lifelines{};
  std::size_t living = 0;
  for (const auto& peer : peers_) {
    if ((buried_ & bit(peer->seat())) == 0) lifelines[living++] = peer->lifeline();
  }
  try {
    if (Lifeline::any_broken({lifelines.data(), living})) bury_the_dead();
  } catch (const std::bad_alloc&) {
    return;  // Nobody was marked as buried, so the next call tries again.
  }
  forget_strangers();
}

void Node::bury_the_dead() {
  std::vector<const Peer*> dead;
  for (const auto& peer : peers_) {
    if (peer->dead()) dead.push_back(peer.get());
  }
  // The earlier dead too: the latest may have been the last to hold their blocks.
  for (const Peer* owner : dead) {
    Seats dead_seats = 0;
    for (const Peer* sharer : dead) {
      if (const auto seat = owner->ledger().seat_of(sharer->id())) dead_seats |= bit(*seat);
    }
    owner->ledger().settle_estate(dead_seats);
  }
  for (const Peer* sharer : dead) {
    ledger_.drop_all(sharer->seat());
    buried_ |= bit(sharer->seat());
  }
}

void Node::forget_strangers() noexcept {
  std::erase_if(peers_, [this](const std::shared_ptr<Peer>& peer) {
    // A peer that holds a block of ours must be watched, even if the group is gone.
    if (peer.use_count() > 1 || ledger_.holds_anything(peer->seat())) return false;
    ledger_.set_seat(peer->seat(), 0);
    buried_ &= ~bit(peer->seat());
    return true;
  });
}

void Node::trim() noexcept {
  const std::scoped_lock lock(mutex_);
  for (const auto& peer : peers_) peer->trim();
}

}  // namespace symmem::host

#include "p2p/shared_fabric.hpp"

namespace symmem::p2p {
namespace {

/// A rank's share opens with its RankStatus and its rings' Cursors. Their Beacons start a new page.
std::size_t beacons_at(std::size_t ranks) noexcept {
  return round_up((ranks + 1) * sizeof(Ring::Cursors), 4096);
}

/// The part of a rank's share that precedes its rings.
std::size_t front_bytes(std::size_t ranks) noexcept {
  return beacons_at(ranks) + round_up(ranks * sizeof(host::Beacon), 4096);
}

/// Each rank's share of the file.
std::size_t share_bytes(std::size_t ranks) noexcept {
  return front_bytes(ranks) + (ranks * Fabric::window_for(ranks));
}

}  // namespace

host::SharedFile SharedFabric::create_file(std::size_t ranks) {
  static_assert(sizeof(RankStatus) <= sizeof(Ring::Cursors));
  const std::size_t size = ranks * share_bytes(ranks);
  host::SharedFile file = host::SharedFile::create("symmem-messages", size);
  if (host::overcommit_is_off()) file.commit(0, size);
  return file;
}

SharedFabric::SharedFabric(host::LocalRanks ranks, const host::SharedFile& file, Heap& charged_heap)
    : Fabric(static_cast<int>(std::ranges::find(ranks.peers, nullptr) - ranks.peers.begin()),
             static_cast<int>(ranks.peers.size())),
      ranks_(std::move(ranks)),
      charged_heap_(charged_heap),
      mapped_(file, 0, ranks_.peers.size() * share_bytes(ranks_.peers.size())) {
  const std::size_t count = ranks_.peers.size();
  const auto share = [&](std::size_t of) { return mapped_.base() + (of * share_bytes(count)); };
  const auto self = static_cast<std::size_t>(rank);
  for (std::size_t other = 0; other < count; ++other) {
    auto* status = reinterpret_cast<RankStatus*>(share(other));
    const auto ring = [&](std::size_t from, std::size_t to) {
      return Ring(
          reinterpret_cast<Ring::Cursors*>(share(to))[1 + from],
          reinterpret_cast<host::Beacon*>(share(to) + beacons_at(count)) [from],
          { share(to) + front_bytes(count) + (from * window), window }, status->doorbell);
    };
    pairs_.push_back({status, ring(self, other), ring(other, self)});
  }
  charged_heap_.add_overhead(static_cast<std::ptrdiff_t>(share_bytes(count)));
}

SharedFabric::~SharedFabric() {
  if (fork_guard_.inherited()) return;
  charged_heap_.add_overhead(-static_cast<std::ptrdiff_t>(share_bytes(pairs_.size())));
  ranks_.peers.clear();  // So that the endpoint can forget the peers that only this group needed.
  ranks_.endpoint->notice_deaths();
}

Presence SharedFabric::presence(int of, bool thorough) const noexcept {
  const auto index = static_cast<std::size_t>(of);
  const bool dead = thorough && of != rank && ranks_.peers[index]->dead();
  const Presence said = pairs_[index].status->presence;
  return dead && said == Presence::present ? Presence::dead : said;
}

void SharedFabric::leave(Presence how) noexcept {
  pair(rank).status->presence = how;
  for (const RingPair& other : pairs_) other.status->doorbell.ring();
}

bool SharedFabric::wait(Caller& caller, const std::function<bool()>& ready,
                        const std::function<void()>& inspect) {
  return pair(rank).status->doorbell.wait(caller, ready, inspect);
}

}  // namespace symmem::p2p

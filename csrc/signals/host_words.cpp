#include "signals/host_words.hpp"

#include <algorithm>
#include <set>

#include "host/backend.hpp"

namespace symmem::signals {
namespace {

const host::HostMapping& mapping_of(const Rendezvous& rendezvous) {
  return static_cast<const host::HostMapping&>(*rendezvous.mapping);
}

// Sequentially consistent: an update publishes earlier writes, and pairs with a Doorbell.
template <class Bits>
Bits update_bits(std::byte* address, const Update& update) {
  const std::atomic_ref word(*reinterpret_cast<Bits*>(address));
  const auto value = static_cast<Bits>(update.value);
  switch (update.kind) {
    case Update::Kind::add:
    case Update::Kind::fetch_add:
      return word.fetch_add(value);
    case Update::Kind::compare_swap: {
      auto old = static_cast<Bits>(update.expected);
      word.compare_exchange_strong(old, value);
      return old;
    }
    default:
      return word.exchange(value);
  }
}

/// An allocation's sharers in all its groups, apart from this rank, as ranks of the world.
struct Sharers {
  explicit Sharers(const Lease& lease) {
    for (const auto& rendezvous : lease.heap().all_rendezvous(lease)) {
      const host::HostMapping& mapping = mapping_of(*rendezvous);
      for (std::size_t rank = 0; rank < mapping.buffers.size(); ++rank) {
        const host::Peer* peer = mapping.peer(rank);
        if (!peer) continue;
        const int name = rendezvous->group->world_rank(static_cast<int>(rank));
        // Read in this order, so that a rank that releases and then exits does not look lost.
        const bool is_dead = peer->dead();
        const bool has_released = mapping.released_by(rank) && !peer->died_holding();
        all.insert(name);
        if (is_dead) dead.insert(name);
        if (mapping.revoked_by(rank)) revoking.insert(name);
        if (has_released) released.insert(name);
        using enum host::HolderTable::Exit;
        const auto exit = peer->holder_table().exit();
        const bool killed_while_holding = exit == unknown && !has_released;
        if (is_dead && (exit == raised || killed_while_holding)) lost.insert(name);
      }
    }
  }

  std::set<int> all, dead, released, lost, revoking;
};

std::string text_of(const std::set<int>& ranks) {
  return ranks_text(std::vector(ranks.begin(), ranks.end()));
}

}  // namespace

std::uint64_t update_on_host(const SymmetricAddress& word, std::size_t size, std::size_t peer,
                             const Update& update) {
  const host::HostMapping& mapping = mapping_of(*word.rendezvous);
  std::byte* const address = mapping.buffers[peer] + word.offset;
  const std::uint64_t old = size == sizeof(std::uint64_t)
                                ? update_bits<std::uint64_t>(address, update)
                                : update_bits<std::uint32_t>(address, update);
  word.rendezvous->check_reaches(peer);
  mapping.doorbell(peer).ring();
  return old;
}

std::string lost_sharers(const Lease& lease) {
  const Sharers sharers(lease);
  if (!sharers.revoking.empty())
    return cat(text_of(sharers.revoking), " shrank or reconfigured the group without this rank");
  const std::set<int>& gone = sharers.dead == sharers.all ? sharers.dead : sharers.lost;
  return gone.empty()
             ? ""
             : cat(text_of(gone), " exited or ", gone.size() == 1 ? "was" : "were", " killed");
}

void wait_on_host(const SymmetricAddress& flag, const Condition& condition, Caller& caller) {
  const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(flag.lease.data() + flag.offset));
  std::uint64_t seen = 0;
  bool done = false;  // A peer may change the flag again between two polls.
  const auto ready = [&] { return done = done || condition.holds(seen = word.load()); };
  const Group& group = *flag.rendezvous->group;
  const auto failure = [&](ErrorKind kind, const auto&... why) {
    return Error(kind, "wait_until(",
                 kComparisonNames[static_cast<std::size_t>(condition.comparison)], " ",
                 number_text(condition.value, condition.is_signed), ")", caller.at(),
                 " failed on rank ", group.world_rank(group.rank()), ": the flag was still ",
                 number_text(seen, condition.is_signed), why...);
  };
  const auto inspect = [&] {
    const std::string lost = lost_sharers(flag.lease);
    flag.rendezvous->check_current();
    if (!lost.empty() && !ready()) throw failure(ErrorKind::peer_lost, ", and ", lost);
  };
  host::Doorbell& doorbell =
      mapping_of(*flag.rendezvous).doorbell(static_cast<std::size_t>(group.rank()));
  if (doorbell.wait(caller, ready, inspect)) return;
  const std::set<int> released = Sharers(flag.lease).released;
  throw failure(ErrorKind::peer_timeout, " after ", caller.timeout().count(), " s",
                released.empty() ? ""
                                 : cat("; the tensor allocated at ", flag.lease->origin.site,
                                       " has been released by ", text_of(released)));
}

}  // namespace symmem::signals

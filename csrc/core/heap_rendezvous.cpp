// How allocations come to be shared, and how their groups divide the signal pad.
//
// A first rendezvous takes two rounds. In the first, ranks compare sizes and swap keys. Each
// then maps its counterparts, which may fail locally; the second round makes that a failure on all
// ranks, and keeps every owner's allocation active until all sharers hold it. It also carries the
// allocations' ids.
#include <algorithm>

#include "core/heap.hpp"

namespace symmem {
namespace {

/// What a rank sends in the first round. It is small enough to arrive in one cache line.
struct RendezvousRecord {
  std::uint64_t fingerprint = 0;
  RemoteKey key;
};

/// The pad words of a channel, in torch's layout: one for each rank.
struct ChannelRange {
  std::size_t first;
  std::size_t end;

  ChannelRange(const Rendezvous& rendezvous, std::size_t channel)
      : first(channel * rendezvous.mapping->pads.size()),
        end(first + rendezvous.mapping->pads.size()) {}
};

void check_no_clash(const Allocation& allocation, const Rendezvous& own, std::size_t channel) {
  const ChannelRange wanted(own, channel);
  std::size_t end_of_used = 0;
  std::optional<std::pair<std::size_t, int>> clash;
  for (const auto& other : allocation.rendezvous) {
    if (other.get() == &own || other->group->closed()) continue;
    for (const std::size_t theirs : other->channels) {
      const ChannelRange used(*other, theirs);
      end_of_used = std::max(end_of_used, used.end);
      if (used.first < wanted.end && wanted.first < used.end)
        clash = {theirs, other->group->size()};
    }
  }
  if (!clash) return;
  const std::size_t width = wanted.end - wanted.first;
  throw Error(ErrorKind::invalid_argument, "channel ", channel, " of this group of ", width,
              " overlaps channel ", clash->first, " of another group, of ", clash->second,
              ", in the signal pad of the tensor allocated at ", allocation.origin.site,
              ". On this rank, channels from ", round_up(end_of_used, width) / width, " are free.");
}

/// Returns the allocation's rendezvous in `group`, or its first if `group` is null.
std::shared_ptr<const Rendezvous> rendezvous_in(const Allocation& allocation, const Group* group) {
  for (const auto& rendezvous : allocation.rendezvous) {
    if (!group || rendezvous->group.get() == group) return rendezvous;
  }
  return nullptr;
}

std::span<std::uint32_t> pad_of(const Allocation& allocation) {
  return {reinterpret_cast<std::uint32_t*>(allocation.block.base + allocation.pad_offset()),
          allocation.pad_size / sizeof(std::uint32_t)};
}

/// Says whether the pad is to be cleared before a rendezvous. That is done while nobody can be
/// using it: before the first, and before the first after a recovery.
///
/// If another group has outlived the recovery, a signal in the pad may be one of its own, so the
/// signals are only noted. `settle_old_signals` deals with each when a group claims its channel.
bool prepare_pad(Allocation& allocation) {
  const bool is_stale = std::exchange(allocation.pad_is_stale, false);
  if (is_stale) allocation.old_signals.clear();
  if (allocation.rendezvous.empty()) return is_stale || !allocation.block.zeroed;
  const std::span<std::uint32_t> pad = pad_of(allocation);
  for (std::size_t word = 0; is_stale && word < pad.size(); ++word) {
    if (std::atomic_ref(pad[word]).load() != 0) allocation.old_signals.push_back(word);
  }
  return false;
}

/// A signal that is older than the rendezvous is not meant for it. No new one can be lost with it,
/// since a sender waits until the word is 0.
void settle_old_signals(Allocation& allocation, const Rendezvous& claimant, std::size_t channel) {
  const ChannelRange range(claimant, channel);
  std::erase_if(allocation.old_signals, [&](std::size_t word) {
    if (word < range.first || word >= range.end) return false;
    if (claimant.follows_old_signals) std::atomic_ref(pad_of(allocation)[word]).store(0);
    return true;
  });
}

}  // namespace

std::shared_ptr<const Rendezvous> Heap::find_rendezvous(const Lease& lease,
                                                        const Group& group) const {
  const Lock lock(mutex_);
  return rendezvous_in(*lease.allocation_, &group);
}

SymmetricAddress Heap::place_of(const void* address, const Group* group) {
  if (inherited()) return {};
  const auto* const byte = static_cast<const std::byte*>(address);
  const Lock lock(mutex_);
  Allocation* const found = registry_.find_with_pad(byte);
  if (!found || found->state != State::active) return {};
  std::shared_ptr<const Rendezvous> joined = rendezvous_in(*found, group);
  SymmetricAddress place{Lease(*this, *found), static_cast<std::size_t>(byte - found->block.base),
                         joined.get(), options_.timeout};
  place.lease.keep(std::move(joined));
  return place;
}

std::optional<Counterpart> Heap::counterpart_at(const void* address) {
  if (inherited()) return std::nullopt;
  const Lock lock(mutex_);
  for (Allocation* const each : registry_.all()) {
    if (each->state != State::active || each->internal) continue;
    std::vector<std::shared_ptr<const Rendezvous>> mapped(each->rendezvous.begin(),
                                                          each->rendezvous.end());
    for (const auto& retired : each->retired) {
      if (auto viewed = retired.lock()) mapped.push_back(std::move(viewed));
    }
    for (const auto& joined : mapped) {
      const std::vector<std::byte*>& bases = joined->mapping->buffers;
      for (std::size_t rank = 0; rank < bases.size(); ++rank) {
        // The differences wrap around for an address below the range.
        const std::size_t offset = reinterpret_cast<std::uintptr_t>(address) -
                                   reinterpret_cast<std::uintptr_t>(bases[rank]);
        const bool in_pad = offset - each->pad_offset() < each->pad_size;
        if (!bases[rank] || (offset > each->nbytes && !in_pad)) continue;
        Counterpart found{Lease(*this, *each), joined.get(), rank, offset};
        found.lease.keep(joined);
        return found;
      }
    }
  }
  return std::nullopt;
}

std::vector<std::shared_ptr<const Rendezvous>> Heap::all_rendezvous(const Lease& lease) const {
  const Lock lock(mutex_);
  return {lease->rendezvous.begin(), lease->rendezvous.end()};
}

RemoteKey Heap::remote_key(const Lease& lease) {
  const Lock lock(mutex_);
  return share(*lease.allocation_);
}

std::pair<RemoteKey, std::shared_ptr<Exposure>> Heap::expose(const Lease& lease) {
  const Lock lock(mutex_);
  Allocation& allocation = *lease.allocation_;
  if (!allocation.exposure) allocation.exposure = std::make_shared<Exposure>();
  return {share(allocation), allocation.exposure};
}

RemoteKey Heap::share(Allocation& allocation) {
  allocation.was_shared = true;
  return backend_->share(allocation.block, keeps(allocation));
}

std::shared_ptr<const Rendezvous> Heap::rendezvous(const Lease& lease,
                                                   const std::shared_ptr<Group>& group,
                                                   Caller& caller) {
  if (auto known = find_rendezvous(lease, *group)) return known;
  Collective collective(
      *group, {.name = "rendezvous", .nbytes = lease->nbytes, .mode = device_type()}, caller);
  // Another thread may have done it while this one waited for the group's lock.
  if (auto known = find_rendezvous(lease, *group)) return known;

  Allocation& allocation = *lease.allocation_;
  const std::shared_ptr<Backend> backend = this->backend();
  Block block;
  const RendezvousRecord own = collective.attempt([&] {
    Lock lock(mutex_);
    const RemoteKey key = share(allocation);
    block = allocation.block;
    if (prepare_pad(allocation)) {
      lock.unlock();
      backend->zero(block.base + allocation.pad_offset(), allocation.pad_size, collective.caller());
    }
    return RendezvousRecord{allocation.fingerprint(), key};
  });

  std::vector<RemoteKey> keys;
  keys.reserve(static_cast<std::size_t>(group->size()));
  for (const Bytes record : collective.round(bytes_of(own))) {
    const auto theirs = peek<RendezvousRecord>(record);
    if (theirs.fingerprint != own.fingerprint) {
      collective.disagree(
          "the tensors are not counterparts",
          cat("on ", allocation.nbytes, " bytes with a signal pad of ", allocation.pad_size,
              allocation.serial == 0 ? "" : cat(", allocation ", allocation.serial), ", from ",
              allocation.origin.site));
    }
    keys.push_back(theirs.key);
  }
  auto joined = std::make_shared<Rendezvous>();
  joined->group = group;
  joined->mapping = collective.attempt([&] {
    return backend->map(block, allocation.pad_offset(), *group, keys, collective.caller());
  });
  for (const Bytes id : collective.round(bytes_of(allocation.id)))
    joined->counterparts.push_back(peek<AllocationId>(id));

  const Lock lock(mutex_);
  joined->follows_old_signals = !allocation.old_signals.empty();
  // Reuse the rendezvous of a closed group with the same counterparts. Otherwise a long-lived
  // tensor would collect one for each short-lived group.
  for (const auto& old : allocation.rendezvous) {
    if (old->group->closed() && old->mapping->buffers == joined->mapping->buffers) {
      old->group = group;
      old->channels.clear();
      old->follows_old_signals = joined->follows_old_signals;
      return old;
    }
  }
  return allocation.rendezvous.emplace_back(std::move(joined));
}

std::shared_ptr<Group> Heap::claim_channel(const Lease& lease, const Rendezvous& rendezvous,
                                           std::int64_t channel) {
  const std::size_t ranks = rendezvous.mapping->pads.size();
  const std::size_t channels = lease->pad_size / sizeof(std::uint32_t) / ranks;
  const auto index = static_cast<std::size_t>(channel);
  if (channel < 0 || index >= channels) {
    throw Error(ErrorKind::invalid_argument, "channel ", channel,
                " is outside the signal pad, whose ", lease->pad_size, " bytes hold ", channels,
                " channels for ", ranks, " ranks (see set_signal_pad_size)");
  }
  const Lock lock(mutex_);
  if (ranks > 1 && std::ranges::find(rendezvous.channels, index) == rendezvous.channels.end()) {
    check_no_clash(*lease.allocation_, rendezvous, index);
    rendezvous.channels.push_back(index);
  }
  if (!lease->old_signals.empty()) settle_old_signals(*lease.allocation_, rendezvous, index);
  return rendezvous.group;
}

}  // namespace symmem

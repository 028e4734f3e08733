#include "core/registry.hpp"

#include <algorithm>

namespace symmem {
namespace {

std::uintptr_t key_of(const std::byte* address) noexcept {
  return reinterpret_cast<std::uintptr_t>(address);
}

}  // namespace

Allocation& Registry::add(std::unique_ptr<Allocation> allocation) {
  Allocation& added = *allocation;
  const std::uintptr_t address = key_of(added.block.base);
  by_address_.insert(address, &added);
  try {
    owned_.insert(added.id, std::move(allocation));
  } catch (...) {
    by_address_.erase(address);
    throw;
  }
  count(added, true);
  stats_.peak_active_bytes = std::max(stats_.peak_active_bytes, stats_.active_bytes);
  stats_.peak_reserved_bytes = std::max(stats_.peak_reserved_bytes, stats_.reserved_bytes);
  announce(added);
  return added;
}

void Registry::move_to(State state, Allocation& allocation) noexcept {
  count(allocation, false);
  allocation.state = state;
  count(allocation, true);
  announce(allocation);
}

Block Registry::remove(Allocation& allocation) noexcept {
  count(allocation, false);
  allocation.state = State::freed;
  announce(allocation);
  const Block block = allocation.block;
  if (!allocation.rendezvous.empty() || allocation.was_cached)
    freed_[freed_count_++ % freed_.size()] = {key_of(block.base), block.size,
                                              allocation.origin.site};
  by_address_.erase(key_of(block.base));
  owned_.erase(allocation.id);
  return block;
}

Allocation* Registry::find(AllocationId id) const noexcept {
  const auto* found = owned_.floor(id);
  return found && found->key == id ? found->value.get() : nullptr;
}

Allocation* Registry::find_at(const std::byte* address) const noexcept {
  const auto* found = by_address_.floor(key_of(address));
  return found && key_of(address) - found->key <= found->value->nbytes ? found->value : nullptr;
}

Allocation* Registry::find_with_pad(const std::byte* address) const noexcept {
  const auto* found = by_address_.floor(key_of(address));
  return found && key_of(address) - found->key < found->value->block.size ? found->value : nullptr;
}

const char* Registry::released_at(const std::byte* address) const noexcept {
  if (const Allocation* known = find_with_pad(address))
    return known->state == State::active ? nullptr : known->origin.site;
  for (std::size_t age = 1; age <= freed_.size(); ++age) {
    const Freed& freed = freed_[(freed_count_ - age) % freed_.size()];
    if (key_of(address) - freed.address < freed.size) return freed.site;
  }
  return nullptr;
}

std::vector<Allocation*> Registry::all() const {
  std::vector<Allocation*> allocations;
  allocations.reserve(owned_.size());
  owned_.for_each([&](const auto& allocation) { allocations.push_back(allocation.get()); });
  return allocations;
}

void Registry::reset_peaks() noexcept {
  stats_.peak_active_bytes = stats_.active_bytes;
  stats_.peak_reserved_bytes = stats_.reserved_bytes;
}

void Registry::add_overhead(std::ptrdiff_t bytes) noexcept {
  for (std::size_t* figure : {&overhead_, &stats_.internal_bytes, &stats_.reserved_bytes}) {
    *figure += static_cast<std::size_t>(bytes);
  }
  stats_.peak_reserved_bytes = std::max(stats_.peak_reserved_bytes, stats_.reserved_bytes);
}

void Registry::count(const Allocation& allocation, bool entering) noexcept {
  const auto adjust = [entering](std::size_t& figure, std::size_t amount) {
    figure = entering ? figure + amount : figure - amount;
  };
  adjust(stats_.reserved_bytes, allocation.block.size);
  if (allocation.internal) {
    adjust(stats_.internal_bytes, allocation.block.size);
  } else if (allocation.state == State::active) {
    adjust(stats_.active_allocations, 1);
    adjust(stats_.active_bytes, allocation.nbytes);
  } else if (allocation.state == State::pending) {
    adjust(stats_.pending_allocations, 1);
    adjust(stats_.pending_bytes, allocation.block.size);
  } else {
    adjust(stats_.cached_bytes, allocation.block.size);
  }
}

void Registry::announce(const Allocation& allocation) const noexcept {
  if (HeapObserver* observer = HeapObserver::installed.load(std::memory_order_acquire)) {
    observer->changed(device_, allocation, stats_);
  }
}

}  // namespace symmem

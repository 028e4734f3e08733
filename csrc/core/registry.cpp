#include "core/registry.hpp"

#include <algorithm>

namespace symmem {

Allocation& Registry::add(std::unique_ptr<Allocation> allocation) {
  Allocation& added = *allocation;
  const auto indexed = by_address_.emplace(added.block.base, &added).first;
  try {
    owned_.emplace(added.id, std::move(allocation));
  } catch (...) {
    by_address_.erase(indexed);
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
  by_address_.erase(block.base);
  owned_.erase(AllocationId{allocation.id});
  return block;
}

Allocation* Registry::find(AllocationId id) const noexcept {
  const auto found = owned_.find(id);
  return found == owned_.end() ? nullptr : found->second.get();
}

Allocation* Registry::find_at(const std::byte* address) const noexcept {
  const auto after = by_address_.upper_bound(address);
  if (after == by_address_.begin()) return nullptr;
  Allocation* before = std::prev(after)->second;
  return std::less_equal{}(address,
                           static_cast<const std::byte*>(before->block.base) + before->nbytes)
             ? before
             : nullptr;
}

std::vector<Allocation*> Registry::all() const {
  std::vector<Allocation*> allocations;
  allocations.reserve(owned_.size());
  for (const auto& [id, allocation] : owned_) allocations.push_back(allocation.get());
  std::ranges::sort(allocations, {}, &Allocation::id);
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
  if (Observer* observer = Observer::installed.load(std::memory_order_acquire)) {
    observer->changed(device_, allocation, stats_);
  }
}

}  // namespace symmem

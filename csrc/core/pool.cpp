#include "core/pool.hpp"

#include "core/heap.hpp"

namespace symmem {

bool Cache::put(Allocation& allocation) noexcept {
  try {
    by_size_[allocation.block.size].push_back(&allocation);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

Allocation* Cache::take(std::size_t size) noexcept {
  // A size's entry stays when it runs empty: a steady loop then never touches the tree.
  for (auto entry = by_size_.lower_bound(size);
       entry != by_size_.end() && entry->first - size <= size / 4; ++entry) {
    if (entry->second.empty()) continue;
    Allocation* found = entry->second.back();
    entry->second.pop_back();
    return found;
  }
  return nullptr;
}

void Cache::erase(const Allocation& allocation) noexcept {
  const auto entry = by_size_.find(allocation.block.size);
  if (entry != by_size_.end()) std::erase(entry->second, &allocation);
}

MemPool::MemPool(Heap& heap) : heap_(heap), id_(heap.add_pool()) {}

MemPool::~MemPool() { heap_.empty_pool(id_, Cache::PendingAction::drop); }

void MemPool::empty_cache() const { heap_.empty_pool(id_, Cache::PendingAction::empty); }

}  // namespace symmem

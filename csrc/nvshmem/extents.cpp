#include "nvshmem/extents.hpp"

#include <algorithm>

namespace symmem::nvshmem {

void Extents::add(std::span<std::byte> block, const std::byte* backed_to) {
  blocks_.emplace(block.data(), block.size());
  begin_ = begin_ ? std::min<const std::byte*>(begin_, block.data()) : block.data();
  end_ = end_ ? std::max(end_, backed_to) : backed_to;
}

std::span<std::byte> Extents::block_at(std::byte* address) const noexcept {
  const auto& [base, size] = *std::prev(blocks_.upper_bound(address));
  return {base, size};
}

std::vector<std::byte*> Extents::bases() const {
  std::vector<std::byte*> bases;
  bases.reserve(blocks_.size());
  for (const auto& [base, size] : blocks_) bases.push_back(base);
  return bases;
}

bool Extents::has_gap(std::size_t size) const noexcept {
  // From the end, where the room usually is.
  const std::byte* next = end_;
  for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
    if (static_cast<std::size_t>(next - block->first) - block->second >= size) return true;
    next = block->first;
  }
  return static_cast<std::size_t>(next - begin_) >= size;
}

}  // namespace symmem::nvshmem

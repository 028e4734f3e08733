#include "host/arena.hpp"

#include <algorithm>

#include "core/bytes.hpp"

namespace symmem::host {
namespace {

constexpr std::size_t kSmallestSegment = std::size_t{64} << 20U;
constexpr std::size_t kLargestSurplus = std::size_t{1} << 30U;

}  // namespace

void Arena::make_room(std::size_t size) {
  if (!by_size_.empty() && by_size_.rbegin()->first >= size) return;
  retire_idle_segments();
  // Growing by half keeps the number of mappings small.
  const std::size_t wanted = std::clamp(in_use_ / 2, kSmallestSegment, kLargestSurplus);
  const std::size_t length = round_up(std::max(size, wanted), page_size());
  table_.file().grow_to(end_ + length);
  segments_.emplace(end_, Segment{end_, std::make_unique<MappedBlocks>(table_, end_, length)});
  add_free(end_, length);
  // The gap keeps free ranges of different segments from ever being neighbours.
  end_ += length + page_size();
}

std::size_t Arena::take(std::size_t size) {
  const auto [length, offset] = *by_size_.lower_bound({size, 0});
  if (length == size) {
    remove_free(free_.find(offset));
  } else {
    reshape_free(free_.find(offset), offset + size, length - size);
  }
  in_use_ += size;
  return offset;
}

void Arena::give_back(std::size_t offset, std::size_t size) {
  const std::size_t returned = size;
  const auto after = free_.lower_bound(offset);
  const auto before = after == free_.begin() ? free_.end() : std::prev(after);
  const bool joins_after = after != free_.end() && after->first == offset + size;
  const bool joins_before = before != free_.end() && before->first + before->second == offset;
  if (joins_after) size += after->second;
  if (joins_before) {
    if (joins_after) remove_free(after);
    reshape_free(before, before->first, before->second + size);
  } else if (joins_after) {
    reshape_free(after, offset, size);
  } else {
    add_free(offset, size);
  }
  in_use_ -= returned;
}

const Arena::Segment& Arena::segment_at(std::size_t offset) const noexcept {
  return std::prev(segments_.upper_bound(offset))->second;
}

void Arena::add_free(std::size_t offset, std::size_t size) {
  free_.emplace(offset, size);
  by_size_.emplace(size, offset);
}

void Arena::remove_free(Free::iterator range) noexcept {
  by_size_.erase({range->second, range->first});
  free_.erase(range);
}

void Arena::reshape_free(Free::iterator range, std::size_t offset, std::size_t size) noexcept {
  auto sized = by_size_.extract({range->second, range->first});
  auto placed = free_.extract(range);
  sized.value() = {size, offset};
  placed.key() = offset;
  placed.mapped() = size;
  by_size_.insert(std::move(sized));
  free_.insert(std::move(placed));
}

void Arena::retire_idle_segments() noexcept {
  std::erase_if(segments_, [this](const auto& entry) {
    const auto range = free_.find(entry.first);
    if (range == free_.end() || range->second != entry.second.size()) return false;
    remove_free(range);
    ++retired_;
    return true;
  });
}

}  // namespace symmem::host

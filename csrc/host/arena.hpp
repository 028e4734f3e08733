// Hands out ranges of a heap file, at addresses that never move.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "host/mapped_blocks.hpp"

namespace symmem::host {

/// The file is mapped in segments, added as needed, so that a heap takes address space in
/// proportion to its use and not to its limit. Best fit; free neighbours in a segment coalesce.
/// Not thread-safe.
class Arena {
 public:
  struct Segment {
    std::size_t offset;
    std::unique_ptr<MappedBlocks> mapped;

    [[nodiscard]] std::size_t size() const noexcept { return mapped->size(); }
  };

  /// The arena uses the table's file from the offset `begin` on.
  Arena(const HolderTable& table, std::size_t begin) noexcept : table_(table), end_(begin) {}

  /// Ensures a free range of `size` bytes.
  void make_room(std::size_t size);

  /// Returns the offset of a range. Call `make_room` first.
  std::size_t take(std::size_t size);
  void give_back(std::size_t offset, std::size_t size);

  [[nodiscard]] const Segment& segment_at(std::size_t offset) const noexcept;
  [[nodiscard]] std::byte* address_of(std::size_t offset) const noexcept {
    const Segment& segment = segment_at(offset);
    return segment.mapped->base() + (offset - segment.offset);
  }
  /// How many idle segments have been given up so far. That happens when a new one is needed.
  [[nodiscard]] std::uint32_t segments_retired() const noexcept { return retired_; }
  [[nodiscard]] std::size_t bytes_in_use() const noexcept { return in_use_; }

 private:
  using Free = std::map<std::size_t, std::size_t>;

  void add_free(std::size_t offset, std::size_t size);
  void remove_free(Free::iterator range) noexcept;
  void reshape_free(Free::iterator range, std::size_t offset, std::size_t size) noexcept;
  void retire_idle_segments() noexcept;

  const HolderTable& table_;
  std::size_t end_;  // Offsets are never mapped twice, so one names a segment to peers for good.
  std::size_t in_use_ = 0;
  std::uint32_t retired_ = 0;
  std::map<std::size_t, Segment> segments_;
  Free free_;                                              // Offset to size.
  std::set<std::pair<std::size_t, std::size_t>> by_size_;  // The same ranges, as (size, offset).
};

}  // namespace symmem::host

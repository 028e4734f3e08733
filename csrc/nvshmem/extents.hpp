// What symmem knows of NVSHMEM's heap, which has no call that says how much room it has.
//
// That heap is one range of addresses, served first fit. When nothing fits, it grows by the whole
// request, rounded up to a granule, and never shrinks. Growth that fails ends the process.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

namespace symmem::nvshmem {

/// Tracks symmem's blocks in that heap, to tell whether a request would grow it. Not thread-safe.
class Extents {
 public:
  /// Notes a block, and that the heap is backed at least as far as `backed_to`.
  void add(std::span<std::byte> block, const std::byte* backed_to);
  void remove(std::byte* base) noexcept { blocks_.erase(base); }

  /// Returns the block that includes `address`. There must be one.
  [[nodiscard]] std::span<std::byte> block_at(std::byte* address) const noexcept;

  /// Returns the blocks' addresses in ascending order, which is the same order on every rank.
  [[nodiscard]] std::vector<std::byte*> bases() const;

  /// Whether `size` bytes fit without growth, provided that nobody else allocates from the heap.
  [[nodiscard]] bool has_gap(std::size_t size) const noexcept;

  /// A lower bound on the heap's physical size.
  [[nodiscard]] std::size_t backed_bytes() const noexcept {
    return static_cast<std::size_t>(end_ - begin_);
  }

 private:
  std::map<std::byte*, std::size_t> blocks_;
  const std::byte* begin_ = nullptr;
  const std::byte* end_ = nullptr;
};

}  // namespace symmem::nvshmem

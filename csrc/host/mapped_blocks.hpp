// Every part of a heap file that this process has mapped, whoever owns it, by address.
#pragma once

#include <map>

#include "host/holder_table.hpp"

namespace symmem::host {

/// A hold on some bytes of a heap file. It lasts while any process has `file` open or mapped.
struct PassedOn {
  SharedFile file;
  std::size_t offset;
};

/// A mapping of blocks: a segment of this process's heap or a peer's, or what was passed on to it.
class MappedBlocks {
 public:
  MappedBlocks(const HolderTable& table, std::size_t offset, std::size_t size)
      : MappedBlocks(table.file(), &table, offset, size) {}

  /// `offset` is a multiple of the page size. `file` is that of a PassedOn, and must outlive this.
  MappedBlocks(const SharedFile& file, std::size_t offset, std::size_t size)
      : MappedBlocks(file, nullptr, offset, size) {}

  MappedBlocks(const MappedBlocks&) = delete;
  MappedBlocks& operator=(const MappedBlocks&) = delete;
  ~MappedBlocks();

  [[nodiscard]] std::byte* base() const noexcept { return range_.base(); }
  [[nodiscard]] std::size_t size() const noexcept { return range_.size(); }

  /// Maps the block at `address` to another offset of the file, or back to its first one.
  void redirect(const std::byte* address, std::size_t size, std::size_t offset);

  /// Whether `address` is in symmetric CPU memory: this process's, a peer's, received or inherited.
  static bool contains(const void* address) noexcept { return find(address) != nullptr; }

  /// Makes a hold for another process on bytes of a shared block, which the caller must be holding.
  static PassedOn pass_on(const void* address, std::size_t nbytes);

 private:
  MappedBlocks(const SharedFile& file, const HolderTable* table, std::size_t offset,
               std::size_t size);

  static const MappedBlocks* find(const void* address) noexcept;
  [[nodiscard]] std::size_t offset_of(const std::byte* address) const noexcept;

  struct Extent {
    std::size_t offset;
    std::size_t size;
  };

  const SharedFile& file_;
  const HolderTable* const table_;
  const std::size_t offset_;
  const MappedRange range_;
  std::map<const std::byte*, Extent> redirected_;  // `fork_mutex()` guards it.
};

}  // namespace symmem::host

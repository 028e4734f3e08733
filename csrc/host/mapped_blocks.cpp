#include "host/mapped_blocks.hpp"

#include "core/error.hpp"
#include "core/process.hpp"

namespace symmem::host {
namespace {

/// Every mapping, by the address at which it ends. `fork_mutex()` guards the map, since a forked
/// child goes on using it. It is never destroyed, because tensors can outlive static destructors.
constinit std::map<const void*, const MappedBlocks*>* all_mapped_blocks = nullptr;

}  // namespace

MappedBlocks::MappedBlocks(const SharedFile& file, const HolderTable* table, std::size_t offset,
                           std::size_t size)
    : file_(file), table_(table), offset_(offset), range_(file, offset, size) {
  const std::scoped_lock lock(fork_mutex());
  if (!all_mapped_blocks) all_mapped_blocks = new std::map<const void*, const MappedBlocks*>;
  all_mapped_blocks->emplace(base() + size, this);
}

MappedBlocks::~MappedBlocks() {
  const std::scoped_lock lock(fork_mutex());
  all_mapped_blocks->erase(base() + size());
}

const MappedBlocks* MappedBlocks::find(const void* address) noexcept {
  const std::scoped_lock lock(fork_mutex());
  if (!all_mapped_blocks) return nullptr;
  const auto next = all_mapped_blocks->upper_bound(address);
  if (next == all_mapped_blocks->end()) return nullptr;
  return std::less<const void*>()(address, next->second->base()) ? nullptr : next->second;
}

void MappedBlocks::redirect(const std::byte* address, std::size_t size, std::size_t offset) {
  const auto within = static_cast<std::size_t>(address - base());
  const std::scoped_lock lock(fork_mutex());
  range_.redirect(within, size, file_, offset);
  if (offset == offset_ + within) {
    redirected_.erase(address);
  } else {
    redirected_[address] = {offset, size};
  }
}

std::size_t MappedBlocks::offset_of(const std::byte* address) const noexcept {
  const std::scoped_lock lock(fork_mutex());
  if (const auto next = redirected_.upper_bound(address); next != redirected_.begin()) {
    const auto& [begin, extent] = *std::prev(next);
    const auto within = static_cast<std::size_t>(address - begin);
    if (within < extent.size) return extent.offset + within;
  }
  return offset_ + static_cast<std::size_t>(address - base());
}

PassedOn MappedBlocks::pass_on(const void* address, std::size_t nbytes) {
  const MappedBlocks* mapped = find(address);
  if (!mapped) throw Error(ErrorKind::invalid_argument, "the tensor is not in symmetric memory");
  PassedOn passed{mapped->file_.reopen(),
                  mapped->offset_of(static_cast<const std::byte*>(address))};
  if (mapped->table_) mapped->table_->note_passing_on();
  // Nobody locks a block's bytes exclusively, so nothing can be in the way.
  std::ignore = passed.file.try_lock(SharedFile::Lock::shared, passed.offset, nbytes);
  return passed;
}

}  // namespace symmem::host

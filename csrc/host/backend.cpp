#include "host/backend.hpp"

#include <bit>
#include <string_view>

#include "host/exchange.hpp"

namespace symmem::host {
namespace {

/// Reading /proc/meminfo is slow, so only requests of at least this size are checked against it.
constexpr std::size_t kAskKernelFrom = std::size_t{64} << 20U;

// A block's cookie is its Location, which is also its remote key. Until the block is shared, it has
// no row in the holder table.
constexpr std::uint32_t kNoRow = HolderTable::kRows;

Location location_of(const Block& block) noexcept { return std::bit_cast<Location>(block.cookie); }

void set_location(Block& block, const Location& location) noexcept {
  block.cookie = std::bit_cast<decltype(block.cookie)>(location);
}

std::optional<std::uint32_t> row_of(const Block& block) noexcept {
  const std::uint32_t row = location_of(block).row;
  return row == kNoRow ? std::nullopt : std::optional(row);
}

/// Hashes a range of the file, which is mapped at `base`. A page of zeros counts as a hole does.
std::size_t checksum(const SharedFile& file, std::size_t offset, const std::byte* base,
                     std::size_t size) {
  const std::hash<std::string_view> hash;
  const std::size_t page = page_size();
  const std::size_t of_zeros = hash(std::string(page, '\0'));
  std::size_t sum = 0;
  for (std::size_t at = offset; at < offset + size;) {
    const auto [from, to] = file.next_pages(at, offset + size);
    for (std::size_t within = from - offset; within < to - offset; within += page) {
      sum += (hash({reinterpret_cast<const char*>(base + within), page}) - of_zeros) * (within + 1);
    }
    at = to;
  }
  return sum;
}

}  // namespace

std::vector<int> HostMapping::holders() const {
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < buffers.size(); ++rank) {
    if (peer(rank) && !released_by(rank)) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

HostBackend::HostBackend(std::shared_ptr<Endpoint> endpoint, std::size_t machine_bytes)
    : endpoint_(std::move(endpoint)),
      holder_table_(endpoint_->holder_table()),
      machine_bytes_(machine_bytes),
      arena_(holder_table_, std::max(HolderTable::kBytes, holder_table_.file().size())) {}

std::size_t HostBackend::heap_bytes() const noexcept {
  const std::scoped_lock lock(mutex_);
  return arena_.bytes_in_use() - set_aside_;
}

void HostBackend::make_room(std::size_t size) {
  const std::scoped_lock lock(mutex_);
  // The kernel gives pages only when they are touched, and kills the process if it then has none.
  // So a request that cannot fit is refused here.
  if (size > machine_bytes_ - (arena_.bytes_in_use() - set_aside_)) {
    throw Error(ErrorKind::out_of_memory, "this process may use ", bytes_text(machine_bytes_));
  }
  if (size >= kAskKernelFrom) {
    if (const std::size_t available = available_memory(); size > available) {
      throw Error(ErrorKind::out_of_memory, "the machine has ", bytes_text(available),
                  " available");
    }
  }
  endpoint_->retry_after_trim([&] { arena_.make_room(size); });
}

Block HostBackend::reserve(std::size_t size) {
  const std::scoped_lock lock(mutex_);
  arena_.make_room(size);
  const std::size_t offset = arena_.take(size);
  try {
    if (commit_eagerly_) holder_table_.file().commit(offset, size);
  } catch (const Error&) {
    arena_.give_back(offset, size);
    throw;
  }
  const Arena::Segment& segment = arena_.segment_at(offset);
  Block block{.base = arena_.address_of(offset), .size = size, .zeroed = true};
  set_location(block, {segment.offset, segment.size(), offset, kNoRow, 0});
  return block;
}

void HostBackend::free(const Block& block) noexcept {
  const std::optional<std::uint32_t> row = row_of(block);
  if (!row || !holder_table_.pages_returned(*row))
    holder_table_.file().discard(location_of(block).offset, block.size);
  if (row) give_back_row(*row);
  const std::scoped_lock lock(mutex_);
  try {
    arena_.give_back(location_of(block).offset, block.size);
    restore_home(block);
  } catch (const std::exception&) {
    return;  // The pages are back with the kernel; only the addresses are lost.
  }
}

void HostBackend::zero(std::byte* begin, std::size_t size, Caller& /*caller*/) {
  std::memset(begin, 0, size);
}

RemoteKey HostBackend::share(Block& block, bool keep) {
  Location location = location_of(block);
  if (location.row == kNoRow) {
    location.row = take_row();
    location.generation = holder_table_.open(location.row, location.offset, block.size, keep);
    set_location(block, location);
  }
  return std::bit_cast<RemoteKey>(location);
}

std::unique_ptr<Mapping> HostBackend::map(const Block& block, std::size_t pad_offset,
                                          const Group& group, std::span<const RemoteKey> keys,
                                          Caller& /*caller*/) {
  const std::shared_ptr<Exchange> exchange = group.exchange();
  const auto* shared = dynamic_cast<const SharedMemoryExchange*>(exchange.get());
  if (!shared && group.size() > 1) {
    throw Error(ErrorKind::backend_unavailable,
                "symmetric CPU memory needs all ranks of the group on one host (and at most ",
                HolderTable::kSlots, " of them), but these are on different hosts");
  }
  const auto own = std::bit_cast<Location>(keys[static_cast<std::size_t>(group.rank())]);
  auto mapping = std::make_unique<HostMapping>(
      shared ? shared->local_ranks()
             : std::make_shared<const LocalRanks>(LocalRanks{endpoint_, {nullptr}}),
      static_cast<std::size_t>(group.rank()), own.row);
  mapping->buffers.reserve(keys.size());
  mapping->pads.reserve(keys.size());
  mapping->holds_.reserve(keys.size() - 1);
  for (std::size_t rank = 0; rank < keys.size(); ++rank) {
    std::byte* base = block.base;
    if (Peer* peer = mapping->local_ranks_->peers[rank].get()) {
      mapping->holds_.push_back(endpoint_->retry_after_trim(
          [&] { return Hold(*peer, endpoint_->id(), std::bit_cast<Location>(keys[rank])); }));
      base = mapping->holds_.back().base();
    }
    mapping->buffers.push_back(base);
    mapping->pads.push_back(base + pad_offset);
  }
  mapping->buffers_on_device = static_cast<const void*>(mapping->buffers.data());
  mapping->pads_on_device = static_cast<const void*>(mapping->pads.data());
  return mapping;
}

void HostBackend::release(Block& block, bool keep) noexcept {
  if (const auto row = row_of(block)) holder_table_.release(*row, keep);
}

bool HostBackend::unreachable(const Block& block) const noexcept {
  const auto row = row_of(block);
  return !row || holder_table_.unheld(*row);
}

void HostBackend::hold_for_child(const Block& block) {
  child_holds_.hold_for_child(location_of(block).row);
}

void HostBackend::drop_inherited(const Block& block) noexcept {
  if (const auto row = row_of(block)) child_holds_.drop(*row);
}

ForkSupport::Holders HostBackend::holders(const Block& block) const {
  const auto row = row_of(block);
  if (!row) return {};
  const bool in_a_slot = holder_table_.holders(*row) != 0;
  return {holder_table_.children(*row), holder_table_.passed_on(*row), in_a_slot};
}

void HostBackend::recycle(Block& block) noexcept {
  if (const auto row = row_of(block)) give_back_row(*row);
  Location location = location_of(block);
  location.row = kNoRow;
  set_location(block, location);
}

void HostBackend::notice_deaths() noexcept {
  endpoint_->notice_deaths();
  const std::scoped_lock lock(mutex_);
  reclaim_revoked_ranges();
}

void HostBackend::renew_key(Block& block) noexcept {
  Location location = location_of(block);
  if (location.row == kNoRow) return;
  location.generation = holder_table_.renew(location.row);
  set_location(block, location);
}

bool HostBackend::held_by(const Block& block, SharerSet sharers) const noexcept {
  const auto row = row_of(block);
  return row && (holder_table_.holders(*row) & sharers.bits) != 0;
}

bool HostBackend::held_by_others(const Block& block, SharerSet sharers) const noexcept {
  const auto row = row_of(block);
  return row && !holder_table_.unheld(*row, sharers.bits | bit(HolderTable::kOwner));
}

bool HostBackend::move(Block& block, SharerSet excluded, bool keep_contents) {
  const SharedFile& file = holder_table_.file();
  const Location old = location_of(block);
  const std::size_t kept = keep_contents ? block.size : 0;
  holder_table_.revoke(old.row);
  if (keep_contents) make_room(block.size);
  const MappedRange old_pages(file, old.offset, block.size);
  const Block fresh = reserve(block.size);
  // Only the pages that exist are copied, since reading the others would make them.
  for (std::size_t at = old.offset; at < old.offset + kept;) {
    const auto [from, to] = file.next_pages(at, old.offset + kept);
    std::memcpy(fresh.base + (from - old.offset), block.base + (from - old.offset), to - from);
    at = to;
  }
  // Other threads write to the old pages until the addresses are redirected, and to the new ones
  // afterwards. So the new pages are read before that moment, and the old ones after it.
  const std::size_t copied = checksum(file, location_of(fresh).offset, fresh.base, kept);
  try {
    const std::scoped_lock lock(mutex_);
    const auto known = homes_.find(block.base);
    const std::size_t home = known == homes_.end() ? old.offset : known->second;
    arena_.segment_at(home).mapped->redirect(block.base, block.size, location_of(fresh).offset);
    homes_[block.base] = home;
    revoked_[old.offset] = {block.size, old.row, excluded.bits};
    set_aside_ += block.size;
  } catch (const Error&) {
    free(fresh);
    throw;
  }
  block.cookie = fresh.cookie;
  const bool is_whole = checksum(file, old.offset, old_pages.base(), kept) == copied;
  holder_table_.release(old.row, /*keep=*/false);
  return is_whole;
}

void HostBackend::reclaim_revoked_ranges() noexcept {
  for (auto entry = revoked_.begin(); entry != revoked_.end();) {
    auto& [offset, range] = *entry;
    // An excluded rank that wakes can touch the range, so its pages are returned again at the end.
    const bool unheld = holder_table_.unheld(range.row);
    if (unheld || (!range.pages_returned && holder_table_.unheld(range.row, range.excluded))) {
      holder_table_.file().discard(offset, range.size);
      range.pages_returned = true;
    }
    if (!unheld) {
      ++entry;
      continue;
    }
    if (!homes_.contains(arena_.address_of(offset))) {
      try {
        arena_.give_back(offset, range.size);
      } catch (const std::bad_alloc&) {
        return;  // The next call tries again.
      }
      set_aside_ -= range.size;
    }
    spare_rows_.push_back(range.row);
    entry = revoked_.erase(entry);
  }
}

/// If a block that is being freed has moved, gives its addresses back to their first range.
void HostBackend::restore_home(const Block& block) {
  const auto found = homes_.find(block.base);
  if (found == homes_.end()) return;
  const std::size_t home = found->second;
  arena_.segment_at(home).mapped->redirect(block.base, block.size, home);
  homes_.erase(found);
  if (revoked_.contains(home)) return;
  arena_.give_back(home, block.size);
  set_aside_ -= block.size;
}

std::uint32_t HostBackend::take_row() {
  const std::scoped_lock lock(mutex_);
  // Peers look at this when they map a new segment, which is for a block that has just got its row.
  if (holder_table_.segments_retired() != arena_.segments_retired())
    holder_table_.set_segments_retired(arena_.segments_retired());
  if (!spare_rows_.empty()) {
    const std::uint32_t row = spare_rows_.back();
    spare_rows_.pop_back();
    return row;
  }
  if (rows_used_ == HolderTable::kRows) {
    throw Error(ErrorKind::out_of_memory, "a rank can share at most ", HolderTable::kRows,
                " allocations at a time");
  }
  // Reserve room for every row, so that giving one back never allocates.
  if (spare_rows_.capacity() <= rows_used_) spare_rows_.reserve(2 * (rows_used_ + std::size_t{1}));
  return rows_used_++;
}

void HostBackend::give_back_row(std::uint32_t row) noexcept {
  const std::scoped_lock lock(mutex_);
  spare_rows_.push_back(row);
}

}  // namespace symmem::host

#include "host/backend.hpp"

#include <bit>

#include "host/board.hpp"

namespace symmem::host {
namespace {

/// Asking the kernel what it has left costs more than a small block is worth.
constexpr std::size_t kAskKernelFrom = std::size_t{64} << 20U;

// A block's cookie: its offset in the file, and its ledger entry plus one while it is shared.
std::size_t offset_of(const Block& block) noexcept { return block.cookie[0]; }

std::optional<std::uint32_t> entry_of(const Block& block) noexcept {
  if (block.cookie[1] == 0) return std::nullopt;
  return static_cast<std::uint32_t>(block.cookie[1] - 1);
}

/// Runs `step` again, with more address space, if it runs out of memory.
template <class Step>
auto with_second_chance(Node& node, const Step& step) {
  try {
    return step();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_memory) throw;
    node.trim();
    return step();
  }
}

}  // namespace

std::vector<int> HostMapping::holders() const {
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < buffers.size(); ++rank) {
    if (peer(rank) && !released_by(rank)) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

HostBackend::HostBackend(std::shared_ptr<Node> node, std::size_t machine_bytes)
    : node_(std::move(node)),
      ledger_(node_->ledger()),
      machine_bytes_(machine_bytes),
      arena_(ledger_.file(), std::max(Ledger::kBytes, ledger_.file().size())) {}

std::size_t HostBackend::heap_bytes() const noexcept {
  const std::scoped_lock lock(mutex_);
  return arena_.bytes_in_use();
}

void HostBackend::make_room(std::size_t size) {
  const std::scoped_lock lock(mutex_);
  // Pages are given when they are touched, and the kernel then answers a shortage by killing.
  if (size > machine_bytes_ - arena_.bytes_in_use()) {
    throw Error(ErrorKind::out_of_memory, "this process may use ", bytes_text(machine_bytes_));
  }
  if (size >= kAskKernelFrom) {
    if (const std::size_t available = available_memory(); size > available) {
      throw Error(ErrorKind::out_of_memory, "the machine has ", bytes_text(available),
                  " available");
    }
  }
  with_second_chance(*node_, [&] { arena_.make_room(size); });
}

Block HostBackend::reserve(std::size_t size) {
  const std::scoped_lock lock(mutex_);
  arena_.make_room(size);
  const std::size_t offset = arena_.take(size);
  try {
    if (commit_eagerly_) ledger_.file().commit(offset, size);
  } catch (const Error&) {
    arena_.give_back(offset, size);
    throw;
  }
  const Arena::Segment& segment = arena_.segment_at(offset);
  return {.base = segment.window->base() + (offset - segment.offset),
          .size = size,
          .zeroed = true,
          .cookie = {offset, 0}};
}

void HostBackend::free(const Block& block) noexcept {
  const std::optional<std::uint32_t> entry = entry_of(block);
  if (!entry || !ledger_.pages_returned(*entry))
    ledger_.file().discard(offset_of(block), block.size);
  if (entry) close_entry(*entry);
  const std::scoped_lock lock(mutex_);
  try {
    arena_.give_back(offset_of(block), block.size);
  } catch (const std::bad_alloc&) {
    return;  // The pages are back with the kernel; only the addresses are lost.
  }
}

void HostBackend::zero(std::byte* begin, std::size_t size, Caller& /*caller*/) {
  std::memset(begin, 0, size);
}

Ticket HostBackend::share(Block& block, bool keep) {
  const std::scoped_lock lock(mutex_);
  std::uint32_t entry = 0;
  if (const auto opened = entry_of(block)) {
    entry = *opened;
  } else {
    if (spare_entries_.empty()) {
      if (entries_used_ == Ledger::kEntries) {
        throw Error(ErrorKind::out_of_memory, "a rank can share at most ", Ledger::kEntries,
                    " allocations at a time");
      }
      // Room for every entry, so that closing one never allocates.
      if (spare_entries_.capacity() <= entries_used_)
        spare_entries_.reserve(2 * (entries_used_ + std::size_t{1}));
      spare_entries_.push_back(entries_used_++);
    }
    entry = spare_entries_.back();
    spare_entries_.pop_back();
    ledger_.open(entry, offset_of(block), block.size, keep);
    block.cookie[1] = entry + std::uint64_t{1};
  }
  const Arena::Segment& segment = arena_.segment_at(offset_of(block));
  return std::bit_cast<Ticket>(
      Location{segment.offset, segment.size(), offset_of(block), entry, ledger_.generation(entry)});
}

std::unique_ptr<Mapping> HostBackend::map(const Block& block, std::size_t pad_offset,
                                          const Group& group, std::span<const Ticket> tickets,
                                          Caller& /*caller*/) {
  const std::shared_ptr<Exchange> exchange = group.exchange();
  const auto* board = dynamic_cast<const Board*>(exchange.get());
  if (!board && group.size() > 1) {
    throw Error(ErrorKind::backend_unavailable,
                "symmetric CPU memory needs all ranks of the group on one host (and at most ",
                Ledger::kSeats, " of them), but these are on different hosts");
  }
  const auto own = std::bit_cast<Location>(tickets[static_cast<std::size_t>(group.rank())]);
  auto mapping = std::make_unique<HostMapping>(
      board ? board->roster() : std::make_shared<const Roster>(Roster{node_, {nullptr}}),
      own.entry);
  mapping->buffers.reserve(tickets.size());
  mapping->pads.reserve(tickets.size());
  mapping->holds_.reserve(tickets.size() - 1);
  for (std::size_t rank = 0; rank < tickets.size(); ++rank) {
    std::byte* base = block.base;
    if (Peer* peer = mapping->roster_->peers[rank].get()) {
      mapping->holds_.push_back(with_second_chance(*node_, [&] {
        return Hold(*peer, node_->id(), std::bit_cast<Location>(tickets[rank]));
      }));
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
  if (const auto entry = entry_of(block)) ledger_.release(*entry, keep);
}

bool HostBackend::unreachable(const Block& block) const noexcept {
  const auto entry = entry_of(block);
  return !entry || ledger_.holders(*entry) == 0;
}

void HostBackend::recycle(Block& block) noexcept {
  if (const auto entry = entry_of(block)) close_entry(*entry);
  block.cookie[1] = 0;
}

void HostBackend::close_entry(std::uint32_t entry) noexcept {
  const std::scoped_lock lock(mutex_);
  spare_entries_.push_back(entry);
}

}  // namespace symmem::host

#include "nvshmem/backend.hpp"

#include <algorithm>

namespace symmem::nvshmem {
namespace {

constexpr std::size_t kTablesInSlab = 256;
constexpr auto kWorkspace = static_cast<std::ptrdiff_t>(Session::kWorkspaceBytes);

/// The state of signals across the network takes 16 bytes for each channel and rank. There are as
/// many channels as a default pad has, and at least 4.
std::size_t network_bytes(std::size_t ranks) {
  return round_up(16 * std::max<std::size_t>(2304, 4 * ranks), 512);
}

std::uint64_t hash_of_mapped_peers(const Session& session) {
  std::uint64_t hash = 1;
  for (const Workspace* each : session.workspaces()) hash = mix(hash, each ? 1 : 0);
  return hash;
}

}  // namespace

PointerTables::PointerTables(Device& device, std::size_t ranks, Heap& charged_heap)
    : device_(device), charged_heap_(charged_heap), table_bytes_(2 * ranks * sizeof(void*)) {
  grow();
}

PointerTables::~PointerTables() {
  charged_heap_.add_overhead(-static_cast<std::ptrdiff_t>(count_ * table_bytes_));
}

void PointerTables::GiveBack::operator()(std::byte* table) const noexcept {
  const std::scoped_lock lock(tables->mutex_);
  tables->spare_.push_back(table);
}

PointerTables::Table PointerTables::take() {
  for (;; grow()) {
    const std::scoped_lock lock(mutex_);
    if (spare_.empty()) continue;
    std::byte* table = spare_.back();
    spare_.pop_back();
    return {table, {this}};
  }
}

void PointerTables::grow() {
  std::byte* slab = device_.allocate(kTablesInSlab * table_bytes_);
  std::unique_lock lock(mutex_);
  spare_.reserve(count_ + kTablesInSlab);  // With room for all, giving back never allocates.
  count_ += kTablesInSlab;
  for (std::size_t i = 0; i < kTablesInSlab; ++i) spare_.push_back(slab + (i * table_bytes_));
  lock.unlock();
  charged_heap_.add_overhead(static_cast<std::ptrdiff_t>(kTablesInSlab * table_bytes_));
}

void* multicast_address(const Rendezvous& rendezvous, Stream stream, Caller& caller) {
  const auto& mapping = static_cast<const CudaMapping&>(*rendezvous.mapping);
  Session& session = *mapping.session;
  Group& group = *rendezvous.group;
  if (!session.has_multicast() || !mapping.all_mapped) return nullptr;
  std::optional<Teams::TeamResult> outcome = session.teams().find(group, /*mapped=*/true);
  if (!outcome) {
    Collective collective(group, {.name = "multicast_ptr"}, caller);
    collective.attempt([&] {
      session.check_usable();
      if (!session.device().capture_on(stream)) return;
      throw Error(ErrorKind::usage,
                  "a subgroup's multicast_ptr must be read once before a CUDA graph is captured");
    });
    outcome = session.teams().create(collective);
  }
  if (!outcome->team) return nullptr;
  caller.will_block();
  return Session::LockedApi(session)->multicast_pointer(
      *outcome->team, mapping.buffers[static_cast<std::size_t>(group.rank())]);
}

CudaBackend::CudaBackend(std::shared_ptr<Session> session, bool networked,
                         WorldBarrier world_barrier, Heap& charged_heap)
    : session_(std::move(session)),
      world_barrier_(std::move(world_barrier)),
      charged_heap_(charged_heap),
      network_bytes_(networked ? network_bytes(session_->workspaces().size()) : 0),
      mapped_peers_(hash_of_mapped_peers(*session_)),
      tables_(session_->device(), session_->workspaces().size(), charged_heap),
      fence_end_(session_->device().take_event()) {
  charged_heap_.add_overhead(kWorkspace);
}

CudaBackend::~CudaBackend() {
  session_->abandon();
  charged_heap_.add_overhead(-kWorkspace);
}

std::size_t CudaBackend::heap_bytes() const noexcept {
  return session_->backed_bytes() - Session::kWorkspaceBytes;
}

Block CudaBackend::reserve(std::size_t size) {
  return {.base = session_->allocate(size + network_bytes_), .size = size};
}

void CudaBackend::zero(std::byte* begin, std::size_t size, Caller& caller) {
  caller.will_block();
  session_->await(fence_end_, caller);
  session_->device().zero(begin, size);
  // Signals to peers across the network keep their state behind the block, not in the pad.
  const std::span<std::byte> network_channels = session_->block_at(begin).last(network_bytes_);
  session_->device().zero(network_channels.data(), network_channels.size());
}

RemoteKey CudaBackend::share(Block& /*block*/, bool /*keep*/) { return {{mapped_peers_}}; }

std::unique_ptr<Mapping> CudaBackend::map(const Block& block, std::size_t pad_offset,
                                          const Group& group, std::span<const RemoteKey> keys,
                                          Caller& caller) {
  caller.will_block();
  session_->await(fence_end_, caller);
  auto mapping = std::make_unique<CudaMapping>();
  mapping->session = session_.get();
  mapping->network_channels = {block.base + block.size, network_bytes_};
  {
    const Session::LockedApi nvshmem(*session_);
    for (int rank = 0; rank < group.size(); ++rank) {
      const int pe = mapping->pes.emplace_back(group.world_rank(rank));
      if (static_cast<std::size_t>(pe) >= session_->workspaces().size()) {
        throw Error(ErrorKind::usage, "rank ", pe, " is outside NVSHMEM's world");
      }
      auto* base = static_cast<std::byte*>(nvshmem->pointer(block.base, pe));
      mapping->buffers.push_back(rank == group.rank() ? block.base : base);
      mapping->pads.push_back(base ? mapping->buffers.back() + pad_offset : nullptr);
    }
  }
  // Each key is a hash of the peers that its rank has mapped. If all are equal to ours, and we have
  // mapped every member, then so has every member.
  mapping->all_mapped = std::ranges::count(mapping->buffers, nullptr) == 0 &&
                        std::ranges::all_of(keys, [&](const RemoteKey& each) {
                          return each.words[0] == mapped_peers_;
                        });

  std::vector<std::byte*> both = mapping->buffers;
  both.insert(both.end(), mapping->pads.begin(), mapping->pads.end());
  mapping->table = tables_.take();
  session_->device().upload(mapping->table.get(), std::as_bytes(std::span(both)));
  mapping->buffers_on_device = mapping->table.get();
  mapping->pads_on_device = mapping->table.get() + (mapping->buffers.size() * sizeof(void*));
  return mapping;
}

DeviceQueues::Reach CudaBackend::reach() const noexcept {
  if (!session_->device().can_fence()) return Reach::none;
  return world_barrier_ ? Reach::world : Reach::own_rank;
}

void CudaBackend::fence(Reach reach, Caller& caller) {
  caller.will_block();
  std::function<void(Stream)> between;
  if (reach == Reach::world && session_->workspaces().size() > 1) {
    between = [&](Stream stream) { world_barrier_(stream, caller.timeout()); };
  }
  fenced_.store(true, std::memory_order_relaxed);
  session_->device().fence(fence_end_, between);
}

bool CudaBackend::busy() const noexcept {
  return fenced_.load(std::memory_order_relaxed) || session_->has_collectives();
}

void CudaBackend::drain(Caller& caller) {
  session_->drain(caller);
  fenced_.store(false, std::memory_order_relaxed);
  session_->check_faults();
}

}  // namespace symmem::nvshmem

// The back end for device="cuda": blocks from NVSHMEM, for a collective Heap.
#pragma once

#include "core/heap.hpp"
#include "nvshmem/session.hpp"

namespace symmem::nvshmem {

/// The arrays of peer pointers that kernels read. They are cut from slabs, so that giving one back,
/// which happens under the heap's mutex, is no CUDA call.
class PointerTables {
 public:
  /// Each table has room for two pointers a rank. Slabs count as internal bytes of `charged_heap`.
  PointerTables(Device& device, std::size_t ranks, Heap& charged_heap);
  PointerTables(const PointerTables&) = delete;
  PointerTables& operator=(const PointerTables&) = delete;
  ~PointerTables();

  struct GiveBack {
    PointerTables* tables;
    void operator()(std::byte* table) const noexcept;
  };
  using Table = std::unique_ptr<std::byte, GiveBack>;

  Table take();

 private:
  void grow();

  Device& device_;
  Heap& charged_heap_;
  const std::size_t table_bytes_;
  std::mutex mutex_;  // Guards the rest.
  std::size_t count_ = 0;
  std::vector<std::byte*> spare_;
};

class CudaMapping final : public Mapping {
 public:
  Session* session = nullptr;
  std::vector<int> pes;  ///< NVSHMEM's number for each rank of the group.
  /// Whether every member has addresses for every other. All members get the same answer.
  bool all_mapped = false;
  /// The state of signals to peers that only the network reaches. It lies behind the block, and is
  /// empty if the world has no such peers.
  std::span<std::byte> network_channels;
  PointerTables::Table table{nullptr, {}};
};

/// The multicast address of an allocation in a group, or null if it can have none. Where it can,
/// the first call for a subgroup's ranks is collective, since it makes their team.
void* multicast_address(const Rendezvous& rendezvous, Stream stream, Caller& caller);

class CudaBackend final : public Backend, private DeviceQueues {
 public:
  /// Queues a barrier of the world on a stream. It is empty unless our kernel reaches all ranks.
  using WorldBarrier = std::function<void(Stream, Seconds timeout)>;

  /// `networked` says whether any rank of the world lacks addresses for another.
  CudaBackend(std::shared_ptr<Session> session, bool networked, WorldBarrier world_barrier,
              Heap& charged_heap);
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;
  ~CudaBackend() override;

  /// NVSHMEM rounds every allocation up to this.
  [[nodiscard]] std::size_t granule() const noexcept override { return 512; }
  [[nodiscard]] std::size_t heap_bytes() const noexcept override;
  void make_room(std::size_t size) override { session_->check_room(size + network_bytes_); }
  Block reserve(std::size_t size) override;
  void free(const Block& block) noexcept override { session_->free(block.base); }
  void zero(std::byte* begin, std::size_t size, Caller& caller) override;
  RemoteKey share(Block& block, bool keep) override;
  std::unique_ptr<Mapping> map(const Block& block, std::size_t pad_offset, const Group& group,
                               std::span<const RemoteKey> keys, Caller& caller) override;
  [[nodiscard]] DeviceQueues* queues() noexcept override { return this; }
  void shut_down() noexcept override { session_->end(); }

 private:
  [[nodiscard]] Reach reach() const noexcept override;
  void fence(Reach reach, Caller& caller) override;
  [[nodiscard]] bool busy() const noexcept override;
  void drain(Caller& caller) override;

  const std::shared_ptr<Session> session_;
  const WorldBarrier world_barrier_;
  Heap& charged_heap_;
  const std::size_t network_bytes_;
  const std::uint64_t mapped_peers_;
  PointerTables tables_;
  // All later work waits for the last fence, symmem's own and NVSHMEM's too. So whatever waits for
  // such work first waits for this event, which it can do with a deadline.
  Event fence_end_;
  // Whether there has been a fence since the last drain. Relaxed: the world's lock orders both.
  std::atomic<bool> fenced_{false};
};

}  // namespace symmem::nvshmem

// Another process's heap, as this one sees it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/process.hpp"
#include "host/child_holds.hpp"
#include "host/mapped_blocks.hpp"

namespace symmem::host {

/// Where a shared block lies in its owner's file. The host back end's RemoteKey.
struct Location {
  std::uint64_t segment_offset;
  std::uint64_t segment_size;
  std::uint64_t offset;
  std::uint32_t row;
  std::uint32_t generation;
};

/// An attached process: its holder table, its liveness pipe, and the segments mapped from it.
class Peer {
 public:
  Peer(EndpointId id, Slot slot, SharedFile heap, Descriptor liveness_pipe)
      : id_(id),
        slot_(slot),
        holder_table_(std::move(heap)),
        liveness_pipe_(std::move(liveness_pipe)) {}

  [[nodiscard]] EndpointId id() const noexcept { return id_; }
  /// The peer's slot in this process's holder table.
  [[nodiscard]] Slot slot() const noexcept { return slot_; }
  [[nodiscard]] const HolderTable& holder_table() const noexcept { return holder_table_; }
  [[nodiscard]] int liveness_pipe() const noexcept { return liveness_pipe_.get(); }

  /// Whether the peer has exited or finalized. What it wrote before then is visible afterwards.
  [[nodiscard]] bool dead() const noexcept { return LivenessPipe::broken(liveness_pipe()); }

  /// Whether the peer was found dead with a hold on one of this process's blocks.
  [[nodiscard]] bool died_holding() const noexcept { return died_holding_.load(); }
  void note_died_holding() const noexcept { died_holding_.store(true); }

  /// How many of the peer's segments this process has unmapped so far.
  [[nodiscard]] std::size_t unmapped() const noexcept {
    return unmapped_.load(std::memory_order_relaxed);
  }

  /// Unmaps the segments that no Hold is using.
  void trim() noexcept;

  /// The three steps of a fork, which give the child a hold wherever this process has one.
  void lock_for_fork() noexcept { mutex_.lock(); }
  void hold_for_child();
  void after_fork(bool in_child) noexcept;

 private:
  friend class Hold;

  void unmap_idle_segments() noexcept;  // Needs the mutex.

  ForkGuard fork_guard_;
  const EndpointId id_;
  const Slot slot_;
  const HolderTable holder_table_;
  const Descriptor liveness_pipe_;

  // This is set before a dead peer's holds are dropped, so they never look like its own release.
  mutable std::atomic<bool> died_holding_{false};
  std::atomic<std::size_t> unmapped_{0};  // Relaxed: it is a hint, and guards nothing.

  std::mutex mutex_;           // Guards the rest.
  std::uint32_t retired_ = 0;  // The owner's `segments_retired()` when we last followed it.
  std::map<std::uint64_t, std::shared_ptr<MappedBlocks>> segments_;
  // How many Holds this process has on each row of the peer's table, where it has only one bit.
  // There can be several: rendezvous in different groups, and collectives in progress.
  std::vector<std::uint32_t> holds_;
  ChildHolds child_holds_{holder_table_};
};

/// Keeps one of a peer's blocks mapped here, and unreclaimed there.
class Hold {
 public:
  /// Throws if the block cannot be mapped, or if its owner has already let it go.
  Hold(Peer& peer, EndpointId self, const Location& location);
  Hold(Hold&&) noexcept = default;
  Hold& operator=(Hold&&) = delete;
  ~Hold() { drop(); }

  void drop() noexcept;

  [[nodiscard]] std::byte* base() const noexcept { return base_; }
  [[nodiscard]] bool passed_on() const noexcept { return peer_.holder_table_.passed_on(row_); }
  [[nodiscard]] bool revoked() const noexcept { return peer_.holder_table_.revoked(row_); }

 private:
  Peer& peer_;
  std::shared_ptr<MappedBlocks> segment_;  // Null once dropped or moved from.
  std::byte* base_;
  std::uint32_t row_;
  Slot slot_;
};

}  // namespace symmem::host

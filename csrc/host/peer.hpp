// Another process's heap, as this one sees it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "host/ledger.hpp"

namespace symmem::host {

/// Where a shared block lies in its owner's file. The host back end's Ticket.
struct Location {
  std::uint64_t segment_offset;
  std::uint64_t segment_size;
  std::uint64_t offset;
  std::uint32_t entry;
  std::uint32_t generation;
};

class Peer {
 public:
  Peer(NodeId id, Seat seat, SharedFile heap, Descriptor lifeline)
      : id_(id), seat_(seat), ledger_(std::move(heap)), lifeline_(std::move(lifeline)) {}

  [[nodiscard]] NodeId id() const noexcept { return id_; }
  /// Its seat in this process's ledger.
  [[nodiscard]] Seat seat() const noexcept { return seat_; }
  [[nodiscard]] const Ledger& ledger() const noexcept { return ledger_; }
  [[nodiscard]] int lifeline() const noexcept { return lifeline_.get(); }

  /// Whether it has exited or finalized. What it wrote before then is visible afterwards.
  [[nodiscard]] bool dead() const noexcept { return Lifeline::broken(lifeline()); }

  /// Unmaps the segments that no Hold is using.
  void trim() noexcept;

 private:
  friend class Hold;

  const NodeId id_;
  const Seat seat_;
  const Ledger ledger_;
  const Descriptor lifeline_;

  std::mutex mutex_;  // Guards the next two.
  std::map<std::uint64_t, std::shared_ptr<Window>> segments_;
  // By ledger entry. Two allocations here may have the same counterpart, in different groups.
  std::vector<std::uint32_t> holds_;
};

/// Keeps one of a peer's blocks mapped here, and unreclaimed there.
class Hold {
 public:
  /// Throws if the block cannot be mapped, or if its owner has already let it go.
  Hold(Peer& peer, NodeId self, const Location& location);
  Hold(Hold&&) noexcept = default;
  Hold& operator=(Hold&&) = delete;
  ~Hold();

  [[nodiscard]] std::byte* base() const noexcept { return base_; }

 private:
  Peer& peer_;
  std::shared_ptr<Window> segment_;  // Null once moved from.
  std::byte* base_;
  std::uint32_t entry_;
  Seat seat_;
};

}  // namespace symmem::host

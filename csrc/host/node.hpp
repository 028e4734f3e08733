// This process among the others on its host.
#pragma once

#include <vector>

#include "core/process.hpp"
#include "host/peer.hpp"

namespace symmem::host {

/// The heap file and lifeline that this process shows to others, and the peers that it has met. The
/// host back end and every group on this host share one. Thread-safe.
class Node {
 public:
  Node();

  [[nodiscard]] NodeId id() const noexcept { return id_; }
  [[nodiscard]] const Ledger& ledger() const noexcept { return ledger_; }
  [[nodiscard]] int lifeline() const noexcept { return lifeline_.far_end(); }
  [[nodiscard]] bool inherited() const noexcept { return birthplace_.inherited(); }

  /// Returns the peer with this id, attaching to it if it is new. The descriptors are borrowed.
  std::shared_ptr<Peer> meet(NodeId id, int heap_fd, int lifeline_fd);

  /// Counts dead peers as having released, returns the pages that only they held, and forgets the
  /// peers that nothing refers to any more.
  void notice_deaths() noexcept;

  /// Gives back the address space of peers' segments that are not in use.
  void trim() noexcept;

 private:
  void bury_the_dead();
  void forget_strangers() noexcept;

  Birthplace birthplace_;
  const NodeId id_;
  const Ledger ledger_;
  const Lifeline lifeline_;

  std::mutex mutex_;  // Guards the rest.
  std::vector<std::shared_ptr<Peer>> peers_;
  Seats buried_ = 0;
  Seat last_seat_ = Ledger::kOwner;
};

/// A group's ranks on this host. Its board and all its mappings share one.
struct Roster {
  std::shared_ptr<Node> node;
  std::vector<std::shared_ptr<Peer>> peers;  ///< In rank order, with null in this rank's own place.
};

}  // namespace symmem::host

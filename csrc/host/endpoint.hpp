// This process among the others on its host.
#pragma once

#include <vector>

#include "core/error.hpp"
#include "core/process.hpp"
#include "host/peer.hpp"

namespace symmem::host {

/// The heap file and liveness pipe that this process shows to others, and the peers that it has
/// attached to. The host back end and every group on this host share one. Thread-safe.
class Endpoint {
 public:
  Endpoint();

  /// The id is random, so it also serves as the token of this process's ForeignMemory.
  [[nodiscard]] const EndpointId& id() const noexcept { return id_; }
  [[nodiscard]] const HolderTable& holder_table() const noexcept { return holder_table_; }
  [[nodiscard]] int liveness_pipe() const noexcept { return liveness_pipe_.read_end(); }
  [[nodiscard]] bool inherited() const noexcept { return fork_guard_.inherited(); }

  /// Returns the peer with this id, attaching to it if it is new. The descriptors are borrowed.
  std::shared_ptr<Peer> attach(EndpointId id, int heap_fd, int liveness_pipe_fd);

  /// Counts dead peers as having released, returns the pages that only they held, and forgets the
  /// peers that nothing refers to any more.
  void notice_deaths() noexcept;

  /// The slots of the peers with these ids, apart from those that are dead or no longer attached.
  [[nodiscard]] SlotMask slots_of_living(std::span<const EndpointId> ids);

  /// Drops the holds of forked children that have ended, in this heap file and in dead peers'.
  void notice_exits_of_children() noexcept;

  /// Runs `step`. If address space runs out, unmaps the peers' idle segments and runs it again.
  template <class Step>
  auto retry_after_trim(const Step& step) {
    try {
      return step();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::out_of_memory) throw;
      trim();
      return step();
    }
  }

 private:
  void before_fork();
  void after_fork(bool in_child) noexcept;
  void trim() noexcept;
  void release_for_dead_peers();
  void detach_unused_peers() noexcept;

  ForkGuard fork_guard_;
  const EndpointId id_;
  const HolderTable holder_table_;
  const LivenessPipe liveness_pipe_;

  std::mutex mutex_;  // Guards the rest.
  std::vector<std::shared_ptr<Peer>> peers_;
  SlotMask known_dead_ = 0;
  Slot last_slot_ = HolderTable::kOwner;

  // This member is last, so that no hook runs on a dying endpoint.
  const ForkHooks fork_hooks_{ForkHooks::Stage::endpoint, [this] { before_fork(); },
                              [this](bool in_child) { after_fork(in_child); }};
};

/// A group's ranks on this host. The group's exchange and all its mappings share one.
struct LocalRanks {
  std::shared_ptr<Endpoint> endpoint;
  std::vector<std::shared_ptr<Peer>> peers;  ///< In rank order, with null in this rank's own place.
};

}  // namespace symmem::host

// The back end for device="cpu": shared memory between the processes of one host.
#pragma once

#include <optional>

#include "core/backend.hpp"
#include "host/arena.hpp"
#include "host/endpoint.hpp"

namespace symmem::host {

/// Keeps a Hold on each peer's counterpart, from the rendezvous until this rank's release.
class HostMapping final : public Mapping {
 public:
  HostMapping(std::shared_ptr<const LocalRanks> local_ranks, std::size_t own_rank,
              std::uint32_t own_row) noexcept
      : local_ranks_(std::move(local_ranks)), own_rank_(own_rank), own_row_(own_row) {}

  void let_go() noexcept override {
    for (Hold& hold : holds_) hold.drop();
  }
  [[nodiscard]] bool passed_on() const noexcept override {
    return std::ranges::any_of(holds_, &Hold::passed_on);
  }
  [[nodiscard]] std::vector<int> holders() const override;
  [[nodiscard]] bool revoked_by(std::size_t rank) const noexcept override {
    return rank != own_rank_ && holds_[rank < own_rank_ ? rank : rank - 1].revoked();
  }

  /// Returns the process behind a rank of the group, or null for this rank itself.
  [[nodiscard]] const Peer* peer(std::size_t rank) const noexcept {
    return local_ranks_->peers[rank].get();
  }
  [[nodiscard]] EndpointId endpoint_id(std::size_t rank) const noexcept {
    return peer(rank) ? peer(rank)->id() : local_ranks_->endpoint->id();
  }
  [[nodiscard]] const HolderTable& holder_table(std::size_t rank) const noexcept {
    return peer(rank) ? peer(rank)->holder_table() : local_ranks_->endpoint->holder_table();
  }
  [[nodiscard]] Doorbell& doorbell(std::size_t rank) const noexcept {
    return holder_table(rank).doorbell();
  }

  /// Whether another rank has released its counterpart.
  [[nodiscard]] bool released_by(std::size_t rank) const noexcept {
    return peer(rank) && (local_ranks_->endpoint->holder_table().holders(own_row_) &
                          bit(peer(rank)->slot())) == 0;
  }

 private:
  friend class HostBackend;

  std::shared_ptr<const LocalRanks> local_ranks_;
  std::size_t own_rank_;
  std::uint32_t own_row_;
  std::vector<Hold> holds_;  // In rank order, without this rank's own place.
};

class HostBackend final : public Backend, private ForkSupport {
 public:
  /// `machine_bytes` is all the memory that this process may use.
  HostBackend(std::shared_ptr<Endpoint> endpoint, std::size_t machine_bytes);

  [[nodiscard]] std::size_t granule() const noexcept override { return page_size_; }
  [[nodiscard]] std::size_t heap_bytes() const noexcept override;
  void make_room(std::size_t size) override;
  Block reserve(std::size_t size) override;
  void free(const Block& block) noexcept override;
  void zero(std::byte* begin, std::size_t size, Caller& caller) override;
  RemoteKey share(Block& block, bool keep) override;
  std::unique_ptr<Mapping> map(const Block& block, std::size_t pad_offset, const Group& group,
                               std::span<const RemoteKey> keys, Caller& caller) override;
  void release(Block& block, bool keep) noexcept override;
  void notice_deaths() noexcept override;
  [[nodiscard]] bool unreachable(const Block& block) const noexcept override;
  void recycle(Block& block) noexcept override;
  void renew_key(Block& block) noexcept override;
  [[nodiscard]] bool held_by(const Block& block, SharerSet sharers) const noexcept override;
  [[nodiscard]] bool held_by_others(const Block& block, SharerSet sharers) const noexcept override;
  [[nodiscard]] bool move(Block& block, SharerSet excluded, bool keep_contents) override;
  [[nodiscard]] ForkSupport* fork_support() noexcept override { return this; }

 private:
  void hold_for_child(const Block& block) override;
  void after_fork(bool in_child) noexcept override { child_holds_.after_fork(in_child); }
  void drop_inherited(const Block& block) noexcept override;
  void abandon_blocks() noexcept override { holder_table_.set_closed(); }
  void notice_exits() noexcept override { endpoint_->notice_exits_of_children(); }
  [[nodiscard]] Holders holders(const Block& block) const override;

  /// A range that a block has moved away from, and that somebody still holds.
  struct RevokedRange {
    std::size_t size = 0;
    std::uint32_t row = 0;
    SlotMask excluded = 0;
    bool pages_returned = false;
  };

  // These need the mutex.
  void reclaim_revoked_ranges() noexcept;
  void restore_home(const Block& block);

  std::uint32_t take_row();
  void give_back_row(std::uint32_t row) noexcept;

  const std::shared_ptr<Endpoint> endpoint_;
  const HolderTable& holder_table_;
  const std::size_t machine_bytes_;
  const std::size_t page_size_ = page_size();
  const bool commit_eagerly_ = overcommit_is_off();
  ChildHolds child_holds_{holder_table_};  // The heap's mutex guards it.

  mutable std::mutex mutex_;  // Guards the rest.
  Arena arena_;
  std::uint32_t rows_used_ = 0;
  std::vector<std::uint32_t> spare_rows_;
  std::map<std::size_t, RevokedRange> revoked_;  // By offset.
  // A block that has moved keeps the addresses of its first range, which is its home. This gives
  // that range's offset for each such block.
  std::map<const std::byte*, std::size_t> homes_;
  std::size_t set_aside_ = 0;  // The bytes of both kinds of range, which back no block.
};

}  // namespace symmem::host

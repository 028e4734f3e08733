// A source of symmetric memory. It reserves, maps and returns blocks; the Heap decides when.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/group.hpp"

namespace symmem {

/// A range of this rank's symmetric memory.
struct Block {
  std::byte* base = nullptr;
  std::size_t size = 0;
  bool zeroed = false;                    ///< Whether the block is known to read as zeros.
  std::array<std::uint64_t, 4> cookie{};  ///< The back end keeps what it likes here.
};

/// What a peer needs in order to reach a block. Only the back end reads it.
struct RemoteKey {
  std::array<std::uint64_t, 4> words{};
};

/// Some of the processes that may hold this rank's blocks. Each has a bit, which the back end gave
/// it.
struct SharerSet {
  std::uint64_t bits = 0;
};

/// The addresses, on this rank, of a block's counterparts in one group.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  virtual ~Mapping() = default;

  /// Tells the sharers that this rank will not touch their counterparts again. Never waits.
  virtual void let_go() noexcept {}

  /// The ranks of the group that are known still to hold this rank's block.
  [[nodiscard]] virtual std::vector<int> holders() const { return {}; }

  /// Whether a process in no group has been given a peer's counterpart. See ForkSupport::Holders.
  [[nodiscard]] virtual bool passed_on() const noexcept { return false; }

  /// Whether a rank has moved its counterpart out of this one's reach. See Backend::move.
  [[nodiscard]] virtual bool revoked_by(std::size_t /*rank*/) const noexcept { return false; }

  std::vector<std::byte*> buffers;  ///< By rank; null for a peer that only the network reaches.
  std::vector<std::byte*> pads;     ///< The signal pads, by rank and null in the same places.
  const void* buffers_on_device = nullptr;  ///< These two are copies that the device can read.
  const void* pads_on_device = nullptr;
};

/// A device's unfinished work, on all its streams: nobody knows which of them have used a block.
class DeviceQueues {
 public:
  /// Says whose earlier work a fence puts before this rank's later work. Each includes the last.
  enum class Reach : std::uint8_t { none, own_rank, world };

  DeviceQueues() = default;
  DeviceQueues(const DeviceQueues&) = delete;
  DeviceQueues& operator=(const DeviceQueues&) = delete;
  virtual ~DeviceQueues() = default;

  /// The widest reach that `fence` supports.
  [[nodiscard]] virtual Reach reach() const noexcept = 0;

  /// Orders work on the device, so the host does not wait. With `world`, all ranks must call it.
  virtual void fence(Reach reach, Caller& caller) = 0;

  /// Whether the back end's `reserve` and `free` must follow a `drain`.
  [[nodiscard]] virtual bool busy() const noexcept = 0;

  /// Waits for all of this rank's work.
  virtual void drain(Caller& caller) = 0;
};

/// How a back end makes a forked child a sharer of the blocks that it inherits, until the child
/// drops them, calls exec or dies. Every method runs under the heap's mutex.
class ForkSupport {
 public:
  /// The processes that keep a block from being reclaimed.
  struct Holders {
    /// The process ids of any rank's forked children. A child that has not run yet shows as 0.
    std::vector<int> children;
    bool passed_on = false;           ///< A process has it from somebody other than its owner.
    bool ranks_or_borrowers = false;  ///< A rank has it, or a process to which its owner sent it.
  };

  ForkSupport() = default;
  ForkSupport(const ForkSupport&) = delete;
  ForkSupport& operator=(const ForkSupport&) = delete;
  virtual ~ForkSupport() = default;

  /// Makes the child that is about to be forked a holder of a shared block.
  virtual void hold_for_child(const Block& block) = 0;
  virtual void after_fork(bool in_child) noexcept = 0;

  /// A forked child calls this when it will not touch the block again.
  virtual void drop_inherited(const Block& block) noexcept = 0;

  /// The heap is closing, and leaves the blocks that children hold to them.
  virtual void abandon_blocks() noexcept = 0;

  /// Looks for children that have died or called exec, and drops their holds for them.
  virtual void notice_exits() noexcept = 0;

  [[nodiscard]] virtual Holders holders(const Block& block) const = 0;
};

/// Methods are called from any thread, concurrently. Those marked "locked" run under the heap's
/// mutex, perhaps from a tensor's deleter: they must never wait for a peer or a device.
///
/// In a collective heap, `reserve`, `free` and `shut_down` are called on all ranks in the same
/// order with the same sizes, outside that mutex, so they may be collective. Otherwise they are
/// locked too.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  /// The destructor may run on one rank alone, so it must not enter a collective.
  virtual ~Backend() = default;

  /// Block sizes are multiples of this, which is a multiple of 256.
  [[nodiscard]] virtual std::size_t granule() const noexcept = 0;

  /// The bytes that the back end holds in order to serve its blocks. Locked.
  [[nodiscard]] virtual std::size_t heap_bytes() const noexcept = 0;

  /// Local. Throws an Error unless `reserve(size)` can be expected to succeed next.
  virtual void make_room(std::size_t size) = 0;

  virtual Block reserve(std::size_t size) = 0;

  /// Takes back a block that no rank can reach any more.
  virtual void free(const Block& block) noexcept = 0;

  /// Zeroes a range that no peer can reach yet. The zeros are in place on return.
  virtual void zero(std::byte* begin, std::size_t size, Caller& caller) = 0;

  /// Returns the key with which peers can reach a block. It may be called again for the same block.
  /// With `keep`, the last peer to let go must not return the block's pages, because the heap may
  /// cache it, or frees it only by agreement. Locked.
  virtual RemoteKey share(Block& block, bool keep) = 0;

  /// Local. Maps the counterparts that `keys` describe, one for each rank of `group`.
  virtual std::unique_ptr<Mapping> map(const Block& block, std::size_t pad_offset,
                                       const Group& group, std::span<const RemoteKey> keys,
                                       Caller& caller) = 0;

  /// Called when this rank releases the block, with `keep` as for `share`. Called again if `keep`
  /// changes while the block is pending, as when its pool is emptied. Locked.
  virtual void release(Block& /*block*/, bool /*keep*/) noexcept {}

  /// Looks for peers that have died, and releases their holds for them. Locked.
  virtual void notice_deaths() noexcept {}

  /// Whether no sharer holds a released block, as far as the back end keeps track. Locked.
  [[nodiscard]] virtual bool unreachable(const Block& /*block*/) const noexcept { return true; }

  /// Undoes `share` for a block that no peer holds any more, before a pool caches it. Locked.
  virtual void recycle(Block& /*block*/) noexcept {}

  /// Makes the block's earlier remote keys useless to peers that do not hold it yet. Locked.
  virtual void renew_key(Block& /*block*/) noexcept {}

  /// Whether one of `sharers` holds the block. Locked.
  [[nodiscard]] virtual bool held_by(const Block& /*block*/, SharerSet /*sharers*/) const noexcept {
    return false;
  }

  /// Whether any process holds the block, apart from its owner and `sharers`. Locked.
  [[nodiscard]] virtual bool held_by_others(const Block& /*block*/,
                                            SharerSet /*sharers*/) const noexcept {
    return false;
  }

  /// Puts other memory, which nobody else holds, behind a shared block's address. Its holders keep
  /// the old memory, whose pages are returned once only `excluded` are left. Returns false if the
  /// contents were to be kept, but a write to them came too late for the copy. Locked.
  [[nodiscard]] virtual bool move(Block& /*block*/, SharerSet /*excluded*/,
                                  bool /*keep_contents*/) {
    return true;
  }

  /// Returns null unless the back end has a device, whose queued work may outlast a release.
  [[nodiscard]] virtual DeviceQueues* queues() noexcept { return nullptr; }

  /// Returns null unless a forked child can reach the blocks.
  [[nodiscard]] virtual ForkSupport* fork_support() noexcept { return nullptr; }

  /// Ends the back end once every block has been freed. The heap skips this after a lost peer.
  virtual void shut_down() noexcept {}
};

}  // namespace symmem

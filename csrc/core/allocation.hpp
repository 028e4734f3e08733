// One symmetric allocation: its block, its state, and everything that belongs to it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/backend.hpp"

namespace symmem {

/// Names an allocation from outside the heap. Never reused within a process, and never 0.
using AllocationId = std::uint64_t;

/// Names a MemPool. 0 is no pool.
using PoolId = std::uint64_t;

enum class State : std::uint8_t {
  active,   ///< A tensor on this rank refers to it.
  pending,  ///< This rank has released it, but a sharer may not have.
  cached,   ///< Every sharer has released it, and a MemPool keeps its block.
  freed,
};

/// The phase, stack and persistence in force when an allocation was made. Allocations that a thread
/// makes under the same ones share one Labels.
struct Labels {
  std::string phase;
  std::string stack;
  bool persistent = false;  ///< Whether it is a deliberate cache, which leak checks skip.
};

/// Where an allocation came from, for reports. `site` and `dtype` point to text that is never
/// freed.
struct Origin {
  static constexpr const char* kNoSite = "<unknown>";

  const char* site = kNoSite;
  const char* dtype = "uint8";
  std::vector<std::int64_t> shape{};
  std::shared_ptr<const Labels> labels{};
};

/// The result of an allocation's rendezvous in one group: where its counterparts are.
struct Rendezvous : std::enable_shared_from_this<Rendezvous> {
  static Error retired_error();
  /// Throws that error if the rendezvous has been retired.
  void check_current() const;
  /// Also throws if `rank` has gone on without this one, and has revoked its counterpart.
  void check_reaches(std::size_t rank) const;

  std::shared_ptr<Group> group;

  std::unique_ptr<Mapping> mapping;
  std::vector<AllocationId> counterparts;       ///< Each rank's id for its own counterpart.
  mutable std::vector<std::size_t> channels{};  ///< The signal channels that the group has used.
  bool follows_old_signals = false;  ///< Whether it is newer than the allocation's `old_signals`.
  /// Whether a recovery has replaced the group. It ends waits on other threads, and guards nothing.
  std::atomic<bool> retired{false};
};

/// A collective shares this with the allocation while its peers may be working on the block.
struct Exposure {
  /// Whether such a call has failed, so a peer may be stalled in it. It guards no other data.
  std::atomic<bool> cut_short{false};
};

/// What leak reports say about a Pin: what holds it, and which line of code made it.
struct PinRecord {
  /// A `message` is on its way to another process, which must still be able to become a sharer.
  enum class HolderKind : std::uint8_t { work, graph, message };
  HolderKind holder;
  const char* site;  ///< This text lives as long as the process.

  bool operator==(const PinRecord&) const = default;
};

/// One unique_ptr in the heap's Registry owns this. The heap's mutex guards what is not const.
struct Allocation {
  const AllocationId id;
  const std::size_t nbytes;    ///< The size that the user asked for.
  const std::size_t pad_size;  ///< The pad follows the data, at `pad_offset()`.
  const bool internal;         ///< Whether it is the library's own workspace.
  const Origin origin;

  Block block{};
  PoolId pool = 0;
  State state = State::active;
  std::size_t leases = 0;
  std::uint64_t serial = 0;   ///< In a collective heap, the number that all ranks know it by.
  bool was_cached = false;    ///< Whether it was ever cached, so all ranks have released it.
  bool was_shared = false;    ///< Whether peers may have its remote key.
  bool was_lent = false;      ///< Whether it has been sent to a process outside any group.
  bool pad_is_stale = false;  ///< Whether a retired rendezvous may have left signals in the pad.
  std::vector<std::size_t> old_signals{};  ///< The pad's words that may still have such signals.
  std::vector<std::shared_ptr<Rendezvous>> rendezvous{};
  /// Each of these lasts while a Lease keeps it, for a peer view or a call in progress.
  std::vector<std::weak_ptr<const Rendezvous>> retired{};
  std::shared_ptr<Exposure> exposure{};  ///< Null until a collective sends the block's key.
  std::vector<PinRecord> pins{};

  static constexpr std::size_t kAlignment = 256;
  [[nodiscard]] std::size_t pad_offset() const noexcept { return round_up(nbytes, kAlignment); }

  /// A fingerprint of what counterparts have in common: their sizes and, in a collective heap, the
  /// call that made them.
  [[nodiscard]] std::uint64_t fingerprint() const noexcept {
    return mix(mix(mix(1, nbytes), pad_size), serial);
  }
};

}  // namespace symmem

// What happened to memory over a stretch of time, kept in bounded space.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <unordered_map>

#include "core/allocation.hpp"

namespace symmem {

/// An AllocationId, or a negative number for the storage of an ordinary tensor.
using BufferId = std::int64_t;

struct Moment {
  std::int64_t nanoseconds = 0;  ///< The time on the steady clock.
  std::uint64_t step = 0;        ///< The number of operations and symmetric allocations so far.
};

/// An operation's use of a buffer. Both texts are never freed, and are null if there was no use.
struct Use {
  const char* site = nullptr;
  const char* operation = nullptr;
};

/// One buffer, from its allocation to its release.
struct Lifetime {
  BufferId id = 0;
  std::size_t nbytes = 0;
  std::string device{};
  Origin origin{};
  Moment born{};
  Moment used{};  ///< The latest use, or `born` if there has been none.
  Use last_use{};
  std::optional<Moment> released{};
};

/// The bytes in use, over all devices, from one instant on.
struct Level {
  std::int64_t nanoseconds = 0;
  std::size_t symmetric = 0;
  std::size_t ordinary = 0;
  std::size_t reserved = 0;

  [[nodiscard]] std::size_t active() const noexcept { return symmetric + ordinary; }
};

/// A copy of a Journal's contents, with the lifetimes in the order in which they began.
struct Summary {
  Moment now{};
  Moment peak{};
  std::size_t peak_active = 0;
  std::size_t peak_reserved = 0;
  std::size_t dropped = 0;  ///< How many lifetimes were left out of `lives` to save space.
  std::vector<Lifetime> lives{};
  std::vector<Level> levels{};
};

/// Peaks are exact, and every buffer that is still active is known. Of released buffers it keeps
/// the latest `capacity`, and from before those the ones that sat unused for the most bytes times
/// steps (the idlers). Old levels are thinned out. Not thread-safe: a Watch locks around it.
class Journal {
 public:
  explicit Journal(std::size_t capacity) noexcept : capacity_(capacity) {}

  /// Counts a step, in which these buffers were used. Ids that it does not know are passed over.
  void step(std::span<const BufferId> used, Use use) noexcept;

  /// These track one buffer. A symmetric buffer's bytes reach the level through `set_symmetric`.
  void begin(Lifetime life);
  void resize(BufferId id, std::size_t nbytes);
  void end(BufferId id);

  void set_symmetric(std::size_t active, std::size_t reserved);

  [[nodiscard]] Summary summary() const;

 private:
  [[nodiscard]] Moment now() const noexcept;
  void level_changed();
  void thin_levels() noexcept;
  void retire(Lifetime life);

  const std::size_t capacity_;
  std::uint64_t steps_ = 0;
  Level level_;
  Summary figures_;  // Only the peaks and `dropped` are kept up to date here.
  std::unordered_map<BufferId, Lifetime> active_;
  std::deque<Lifetime> released_;
  std::vector<Lifetime> idlers_;  // A min-heap by waste, so the least wasteful is dropped first.
  std::vector<Level> levels_;
};

}  // namespace symmem

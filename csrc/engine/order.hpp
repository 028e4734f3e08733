// The collectives that wait to run in one group, and where each stands in the program.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <unordered_map>

#include "core/group.hpp"
#include "engine/origin.hpp"

namespace symmem::engine {

class QueuedRequest;

/// A place in *program order*, which is the order that calls would have if each callback ran where
/// it was attached. It has a number for each enclosing callback, and then one of its own.
using Position = std::vector<std::uint64_t>;

/// One collective, from when it is made until it has run.
struct QueuedCall {
  /// The label of every call that is made outside a callback.
  static constexpr std::uint64_t kOutsideCallbacks = 0;

  std::string name;
  Seconds timeout;
  std::shared_ptr<Group> group;
  CallOrigin origin;
  bool moves_data = true;   ///< False for a barrier, which pairs with any other.
  bool restartable = true;  ///< Whether it can start again after its first round was OrderConflict.
  std::shared_ptr<QueuedRequest> request{};  ///< Null if it is synchronous, and while it runs.

  // CallOrder sets the rest.
  Position position{};
  std::shared_ptr<const QueuedCall> after{};  ///< The call that it directly follows.
  std::uint64_t callbacks = 0;  ///< A hash of the callbacks that lead from `after` to it.
  std::uint64_t number = 0;     ///< Once it has run: its number in the group, from 1.
  bool synchronous = false;
  bool raced = false;  ///< It is displaced, or overlapped another thread's synchronous call.

  /// Whether the call may run next. Only a ready call has a label.
  [[nodiscard]] bool ready() const noexcept { return !after || after->number != 0; }
  /// The label is equal on all ranks for the same call, whichever threads made it, and whenever.
  [[nodiscard]] std::uint64_t label() const noexcept;
};

/// What one rank could run next.
struct Candidates {
  /// Whether an unfinished callback precedes `first`, and so may yet make an earlier call.
  enum class Gap : std::uint8_t { none, overtaken_callback, callback };

  std::vector<std::shared_ptr<QueuedCall>> ready;  ///< The oldest comes first.
  std::shared_ptr<QueuedCall> first;               ///< In program order.
  bool overtaken = false;  ///< Whether a call that follows `first` in program order has run.
  Gap gap = Gap::none;
};

/// A callback runs on the thread that attaches it if its future is complete, and otherwise later on
/// another. So ranks that run one program make their calls in different orders. This gives each
/// call a label and a position that do not depend on timing. Not thread-safe.
class CallOrder {
 public:
  /// `function` is a hash of the callback's name.
  void attach(CallbackId parent, CallbackId callback, std::uint64_t function);
  /// Forgets a callback that has returned, or will never run.
  void detach(CallbackId callback) noexcept { callbacks_.erase(callback); }

  void add(const std::shared_ptr<QueuedCall>& call);
  /// Forgets a call that has run, or never will.
  void remove(QueuedCall& call) noexcept;

  [[nodiscard]] bool empty() const noexcept { return calls_.empty(); }
  /// Whether no call is left that was added when `clock()` was `time` or less.
  [[nodiscard]] bool has_passed(std::uint64_t time) const noexcept;
  [[nodiscard]] std::uint64_t clock() const noexcept { return clock_; }
  [[nodiscard]] bool has_call_from(const std::string& thread) const noexcept;

  // These need a call to be waiting.
  [[nodiscard]] const std::shared_ptr<QueuedCall>& oldest() const { return calls_.front(); }
  /// Whether the oldest call can start with no agreement: it is the main thread's, and the ranks
  /// would choose it if all had it.
  [[nodiscard]] bool oldest_is_obvious() const noexcept;
  [[nodiscard]] Candidates candidates() const;

 private:
  /// Code whose calls run in the order in which it makes them: a callback, or all outside them.
  struct Strand {
    Position position{};
    std::shared_ptr<const QueuedCall> last{};  // Its last call, or else the one that it follows.
    std::uint64_t callbacks = 0;               // As in QueuedCall, for its next call.
    std::map<std::uint64_t, std::uint64_t> attached{};  // Since its last call: counts by function.
  };

  Strand& strand_of(CallbackId callback);
  Position next_position(const Strand& strand);

  Strand outside_;
  std::unordered_map<CallbackId, Strand> callbacks_;
  std::deque<std::shared_ptr<QueuedCall>> calls_;  // The oldest comes first.
  std::size_t from_callbacks_ = 0;                 // How many of those a callback made.
  std::size_t synchronous_ = 0;                    // How many of the others are synchronous.
  std::uint64_t clock_ = 0;
  std::uint64_t removed_ = 0;
  Position furthest_;  // The latest position of any call that has run.
};

}  // namespace symmem::engine

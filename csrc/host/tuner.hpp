// Chooses how to move bytes between the ranks of a host, by timing the transfers themselves.
//
// No way is always the fastest. Between cores that share no cache, plain stores into a buffer that
// the peer has just read take five times as long as streaming ones on some processors, and less
// time on others. The kernel's one copy beats two on some hosts, and takes three times as long on
// others. A hypervisor or the scheduler also moves ranks between cores within seconds.
#pragma once

#include <array>
#include <map>
#include <span>
#include <tuple>

#include "core/caller.hpp"
#include "host/copy.hpp"
#include "host/distance.hpp"

namespace symmem::host {

/// How a transfer moves its bytes. All ways give the same result.
struct Way {
  /// The stores into memory that a peer reads next.
  Stores to_peer = Stores::plain;
  /// The stores into this rank's own result.
  Stores to_result = Stores::plain;
  /// Whether the data goes in smaller chunks. The reader then starts sooner, and the same buffer
  /// makes a longer ring of them.
  bool short_chunks = false;
  /// Whether the kernel copies the data straight out of the sender's memory, if it allows that.
  bool pulled = false;

  bool operator==(const Way&) const = default;
};

/// Finds and follows the fastest way for one kind and size of transfer.
///
/// Transfers run in stints of a few calls. Most stints take the best way so far, and now and then
/// one is a trial of another, which takes over if it is faster. The more a way lost by, the longer
/// it waits for its next trial, so trials take a bounded share of the time. That margin is taken
/// from the best way's latest stints: when the best slows down, the others are tried again at once.
///
/// The choices depend only on the arguments of `record`, in integer arithmetic. So ranks that give
/// their tuners the same figures choose alike.
class Tuner {
 public:
  /// The ways to choose from are those that use no option which `offered` lacks.
  explicit Tuner(Way offered) noexcept;

  [[nodiscard]] Way way() const noexcept { return candidates_[current_].way; }

  /// A call that ended at `now` took the given way. It is ignored if the stint has since changed.
  void record(Way way, Clock::duration took, Clock::time_point now) noexcept;

 private:
  static constexpr std::size_t kStintCalls = 5;

  struct Candidate {
    Way way;
    Clock::duration took{};  // A call's time in its latest stint, or zero if it is to be tried.
    Clock::time_point measured{};
  };

  [[nodiscard]] bool is_hopeless(std::span<const Clock::duration> times) const noexcept;
  [[nodiscard]] std::size_t next_trial(Clock::time_point now) const noexcept;

  std::array<Candidate, 8> candidates_{};
  std::size_t count_ = 0;
  std::size_t best_ = 0;
  std::size_t current_ = 0;
  int stints_since_trial_ = 0;
  Clock::duration previous_stint_ = Clock::duration::max();  // The best way's.
  // The calls of the current stint so far, and their times.
  std::size_t calls_ = 0;
  std::array<Clock::duration, kStintCalls> times_{};
};

/// A Tuner for each kind of transfer, each power of two of its size, and each distance. So when
/// cores move, the way that was found for their new distance is taken at once. Not thread-safe.
class Tuners {
 public:
  /// Smaller transfers are not worth reading the clock for. They take the default way.
  static constexpr std::size_t kFromBytes = std::size_t{16} << 10U;

  /// The way for one transfer. It is false if the transfer need not be timed.
  class Choice {
   public:
    Choice() = default;
    Choice(Tuner& tuner, std::size_t nbytes) noexcept
        : way(tuner.way()), tuner_(&tuner), nbytes_(nbytes) {}

    explicit operator bool() const noexcept { return tuner_ != nullptr; }
    void record(Clock::duration took, Clock::time_point now) const noexcept;
    void record_since(Clock::time_point start) const noexcept {
      const Clock::time_point now = Clock::now();
      record(now - start, now);
    }

    Way way;

   private:
    Tuner* tuner_ = nullptr;
    std::size_t nbytes_ = 0;
  };

  /// `kind` is the caller's own number. `offered` must be the same for all transfers of that kind;
  /// the options that make no sense at this size are left out here.
  [[nodiscard]] Choice choose(int kind, std::size_t nbytes, Way offered,
                              Distance distance = Distance::near) {
    if (nbytes < kFromBytes) return {};
    return {tuner_for(kind, nbytes, offered, distance), nbytes};
  }

 private:
  Tuner& tuner_for(int kind, std::size_t nbytes, Way offered, Distance distance);

  std::map<std::tuple<int, std::size_t, Distance>, Tuner> tuners_;
};

}  // namespace symmem::host

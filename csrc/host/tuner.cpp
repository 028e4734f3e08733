#include "host/tuner.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace symmem::host {
namespace {

/// In the order of their first trials. The first that is offered is the best until then.
constexpr std::array<Way, 8> kWays{{
    {.to_result = Stores::streaming},
    {},
    {.to_peer = Stores::streaming, .to_result = Stores::streaming},
    {.to_peer = Stores::streaming},
    {.to_result = Stores::streaming, .pulled = true},
    {.pulled = true},
    {.short_chunks = true},
    {.to_peer = Stores::streaming, .short_chunks = true},
}};
static_assert(std::ranges::none_of(kWays, [](Way way) { return way.pulled && way.short_chunks; }),
              "a collective that pulls expects the addresses at the front of each cell");

/// Below this size, a transfer is at most two short chunks, and a system call costs too much.
constexpr std::size_t kLongTransferBytes = std::size_t{128} << 10U;

/// The first calls of a stint find the caches as the previous way left them, so they do not count.
/// Of the others only the fastest does, since an interruption can only add time.
constexpr std::size_t kWarmUpCalls = 2;

/// A way waits this many times as long as its next trial is expected to lose.
constexpr int kWaitPerLoss = 400;

/// A trial that lost by more times the best than this was probably interrupted.
constexpr int kMostLoss = 4;

/// Trials of ways that are not expected to win have this many stints of the best between them.
constexpr int kStintsBetweenTrials = 16;

/// Streaming to a peer counts as a third slower than it was. Its reader pays too, which a sender
/// may not see, and it takes twice as long once the cores are near. Where it helps, it wins by far
/// more.
constexpr int kStreamingHandicap = 3;

/// A smaller difference is taken for noise.
constexpr bool beats(Clock::duration one, Clock::duration other) noexcept {
  return one < other - (other / 16);
}

}  // namespace

Tuner::Tuner(Way offered) noexcept {
  static_assert(kWays.size() == std::tuple_size_v<decltype(candidates_)>);
  for (const Way& way : kWays) {
    if (way.to_peer <= offered.to_peer && way.to_result <= offered.to_result &&
        way.short_chunks <= offered.short_chunks && way.pulled <= offered.pulled)
      candidates_[count_++].way = way;
  }
}

void Tuner::record(Way way, Clock::duration took, Clock::time_point now) noexcept {
  if (way != this->way()) return;
  times_[calls_++] = way.to_peer == Stores::streaming ? took + (took / kStreamingHandicap) : took;
  const std::span times(times_.data(), calls_);
  const bool whole = calls_ == kStintCalls;
  if (!whole && !is_hopeless(times)) return;

  calls_ = 0;
  const Clock::duration stint = std::ranges::min(times.subspan(whole ? kWarmUpCalls : 0));
  Candidate& current = candidates_[current_];
  current.measured = now;
  if (current_ == best_) {
    // One slow stint is not enough to make another way look good.
    current.took = std::min(stint, std::exchange(previous_stint_, stint));
    stints_since_trial_ = std::min(stints_since_trial_ + 1, kStintsBetweenTrials);
    current_ = next_trial(now);
    return;
  }
  current.took = stint;
  stints_since_trial_ = 0;
  if (beats(stint, candidates_[best_].took)) {
    // The machine may have changed between the two stints, so the loser has another trial at once.
    candidates_[std::exchange(best_, current_)].took = {};
    previous_stint_ = stint;
  }
  current_ = best_;
}

/// Whether a trial can end early. All of its calls must be slow, so one interruption cannot end it.
bool Tuner::is_hopeless(std::span<const Clock::duration> times) const noexcept {
  if (current_ == best_ || times.size() < kWarmUpCalls) return false;
  const Clock::duration best = candidates_[best_].took;
  return std::ranges::min(times) > (times.size() == kWarmUpCalls ? 2 * best : best + (best / 4));
}

/// Returns the best way itself if no trial is due.
std::size_t Tuner::next_trial(Clock::time_point now) const noexcept {
  const Clock::duration best = candidates_[best_].took;
  std::size_t fastest = best_;
  std::size_t longest_due = best_;
  for (std::size_t index = 0; index < count_; ++index) {
    const Candidate& each = candidates_[index];
    if (each.took < candidates_[fastest].took) fastest = index;
    const Clock::duration loss = std::min(each.took - best, kMostLoss * best);
    const bool due = now - each.measured >= loss * Clock::rep{kStintCalls} * kWaitPerLoss;
    if (due && each.measured < candidates_[longest_due].measured) longest_due = index;
  }
  if (beats(candidates_[fastest].took, best - (best / 8))) return fastest;
  return stints_since_trial_ == kStintsBetweenTrials ? longest_due : best_;
}

void Tuners::Choice::record(Clock::duration took, Clock::time_point now) const noexcept {
  // A tuner's sizes span a factor of two, so the time is scaled to the smallest of them. A process
  // can be stopped for any length of time, which must not overflow the tuner's products.
  constexpr Clock::rep kSteps = 1024;
  const auto steps = static_cast<Clock::rep>(nbytes_ / (std::bit_floor(nbytes_) / kSteps));
  tuner_->record(way, std::min<Clock::duration>(took, std::chrono::hours(1)) * kSteps / steps, now);
}

Tuner& Tuners::tuner_for(int kind, std::size_t nbytes, Way offered, Distance distance) {
  const std::size_t size = std::bit_floor(nbytes);
  if (size < kUncachedBytes) offered.to_result = Stores::plain;
  if (size < kLongTransferBytes) offered.short_chunks = offered.pulled = false;
  return tuners_.try_emplace({kind, size, distance}, offered).first->second;
}

}  // namespace symmem::host

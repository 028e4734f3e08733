// The only way in which the core talks to other ranks.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/bytes.hpp"
#include "core/caller.hpp"

namespace symmem {

/// A round's result: each rank's record, in rank order. It is valid until the next round.
using Records = std::span<const Bytes>;

/// One rank's record, given as byte ranges that are sent one after another.
using Parts = std::span<const Bytes>;

/// Drops the first `count` bytes of the parts.
inline void skip(std::span<Bytes> parts, std::size_t count) noexcept {
  for (Bytes& part : parts) {
    const std::size_t dropped = std::min(count, part.size());
    part = part.subspan(dropped);
    count -= dropped;
  }
}

/// All-gathers records within a group. A Group lets one thread at a time run rounds.
class Exchange {
 public:
  Exchange() = default;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  /// Runs one round, whose records may differ in length. If a rank is late or lost, every rank gets
  /// `peer_timeout` or `peer_lost`: a round never completes for some and not for others.
  virtual Records all_gather(Parts record, Caller& caller) = 0;

  /// Tells the peers, without waiting, that this rank will join no further round, and ends a round
  /// in progress here. `why` is `peer_timeout`, `peer_lost`, or `usage` for an orderly departure.
  /// Any thread may call it.
  virtual void abandon(ErrorKind why) noexcept = 0;

  /// Throws if a peer is known to have abandoned the exchange after a failure. Never waits.
  virtual void check_peers() const {}

  /// Tells the peers that this rank is about to run the next round, and says whether all have done
  /// the same or joined it. It waits only for a moment.
  [[nodiscard]] virtual bool peers_are_ready() { return false; }
};

/// The exchange of a world of one.
class SoloExchange final : public Exchange {
 public:
  Records all_gather(Parts record, Caller& /*caller*/) override {
    joined_.clear();
    for (const Bytes part : record) append(joined_, part);
    own_ = joined_;
    return {&own_, 1};
  }

  void abandon(ErrorKind /*why*/) noexcept override {}
  [[nodiscard]] bool peers_are_ready() override { return true; }

 private:
  std::vector<std::byte> joined_;
  Bytes own_;
};

}  // namespace symmem

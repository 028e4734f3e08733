// What carries the packets of a group's messages.
#pragma once

#include <bit>
#include <functional>
#include <optional>

#include "core/exchange.hpp"
#include "host/tuner.hpp"
#include "p2p/packet.hpp"

namespace symmem::p2p {

/// A stream of bytes from each rank to each, itself included. The Engine's mutex guards every
/// method but `wait`. Only that and `stop_carrying` wait for peers.
class Fabric {
 public:
  using RequestId = std::uint64_t;

  /// The `window` of a group of this many ranks. It is a power of two.
  static constexpr std::size_t window_for(std::size_t ranks) noexcept {
    constexpr std::size_t kKiB = 1024;
    return std::clamp(std::bit_floor(2048 * kKiB / ranks), 32 * kKiB, 256 * kKiB);
  }

  Fabric(int own_rank, int ranks) noexcept
      : rank(own_rank), size(ranks), window(window_for(static_cast<std::size_t>(ranks))) {}
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  /// These return the number of bytes that they moved. `packet` is all that is left of one.
  virtual std::size_t write(int to, Parts packet, host::Way way) noexcept = 0;
  virtual std::size_t read(int from, std::span<std::byte> room) noexcept = 0;

  /// Measures how far off the rank's core is. Gives nothing unless the stream to it is in shared
  /// memory, and all ways are then the same to `write`.
  [[nodiscard]] virtual std::optional<host::Distance> distance_to(int /*rank*/) noexcept {
    return std::nullopt;
  }

  /// Whether `write` is certain to take this many bytes, and they would outlive this process.
  [[nodiscard]] virtual bool has_room(int /*to*/, std::size_t /*nbytes*/) noexcept { return false; }

  /// Whether the packet just written would still be lost if this process died. If so, its send is
  /// not finished until `take_carried` returns it.
  [[nodiscard]] virtual bool finishes_later(int /*to*/, RequestId /*request*/) noexcept {
    return false;
  }

  /// Whether the data of a message that is clear to send goes beside the stream, rather than in
  /// packets. If so, both ends start it, in the same order, and `take_carried` says when it is
  /// done.
  [[nodiscard]] virtual bool carries_data(int /*peer*/) const noexcept { return false; }
  virtual void send_data(int /*to*/, Bytes /*data*/, RequestId /*request*/) noexcept {}
  virtual void receive_data(int /*from*/, std::span<std::byte> /*room*/,
                            RequestId /*request*/) noexcept {}
  [[nodiscard]] virtual std::optional<RequestId> take_carried() noexcept { return std::nullopt; }
  /// Makes sure that no message's memory is touched again. It may wait for a moment.
  virtual void stop_carrying() noexcept {}

  /// All that an absent rank wrote can be read, and no data is being carried to or from it. A death
  /// may show only if `thorough` is set.
  [[nodiscard]] virtual Presence presence(int of, bool thorough) const noexcept = 0;

  /// Tells the peers that this rank will write no more, and wakes its threads in `wait`.
  virtual void leave(Presence how) noexcept = 0;

  /// Waits as host::Doorbell::wait does. It wakes when a stream can move, or a thread moves one.
  [[nodiscard]] virtual bool wait(Caller& caller, const std::function<bool()>& ready,
                                  const std::function<void()>& inspect) = 0;

  const int rank;
  const int size;
  /// The bytes that reach a peer even while it reads none.
  const std::size_t window;
};

}  // namespace symmem::p2p

// What carries the packets of a group's messages.
#pragma once

#include <functional>

#include "core/exchange.hpp"
#include "p2p/packet.hpp"

namespace symmem::p2p {

/// A stream of bytes from each rank to each, itself included. The Engine's mutex guards every
/// method but `wait`, which is the only one that waits.
class Fabric {
 public:
  Fabric(int own_rank, int ranks, std::size_t eager_window) noexcept
      : rank(own_rank), size(ranks), window(eager_window) {}
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  /// Finds out which streams can move. Without it, the next three may be out of date.
  virtual void poll() noexcept {}

  /// These return the number of bytes that they moved. `packet` is all that is left of one.
  virtual std::size_t write(int to, Parts packet) noexcept = 0;
  virtual std::size_t read(int from, std::span<std::byte> room) noexcept = 0;

  /// Whether `write` is certain to take this many bytes.
  [[nodiscard]] virtual bool has_room(int /*to*/, std::size_t /*nbytes*/) noexcept { return false; }

  /// All that an absent rank wrote can be read. A death may show only if `thorough` is set.
  [[nodiscard]] virtual Presence presence(int of, bool thorough) const noexcept = 0;

  /// Tells the peers that this rank will write no more, and wakes its threads in `wait`.
  /// `unfinished` has, by rank, what is left of a packet that `write` has taken in part.
  virtual void leave(Presence how, std::span<const std::vector<std::byte>> unfinished) noexcept = 0;

  /// Waits as host::Doorbell::wait does. It wakes when a stream can move, or a thread moves one.
  [[nodiscard]] virtual bool wait(Caller& caller, const std::function<bool()>& ready,
                                  const std::function<void()>& inspect) = 0;

  const int rank;
  const int size;
  /// The bytes that reach a peer even while it reads none.
  const std::size_t window;
};

}  // namespace symmem::p2p

// One rank's use of the Gloo that carries a group's collectives and messages between hosts.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>

#include "capi/gloo_table.hpp"
#include "core/process.hpp"
#include "engine/hosts/mailbox.hpp"
#include "p2p/packet.hpp"

namespace symmem::engine {

/// Gloo can only block on one transfer, and cannot withdraw it. A Network adds what the engine
/// needs besides: waits that return every few milliseconds, news of broken connections, and an end
/// that loses no data. Its *monitor* thread sees to all three. Thread-safe.
class Network {
 public:
  /// Takes `gloo` over and starts to connect. Dropping the last copy of the result closes the
  /// network, which waits a short while for the peers to have all that was sent.
  static std::shared_ptr<Network> open(const capi::GlooTable& table, capi::Gloo* gloo, int rank,
                                       int size);

  /// Waits for at most `limit`, and returns a rank that is not connected yet, if there is one.
  /// Throws if a connection has failed. Nothing may be posted until all ranks are connected.
  [[nodiscard]] std::optional<int> await_connections(Seconds limit);

  /// Has forked children close these sockets of Gloo's, so that none hides this process's death.
  void close_in_children(std::span<const int> sockets);

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return static_cast<int>(presences_.size()); }

  /// Neither waits. If the connection is broken, the Transfer has failed.
  [[nodiscard]] Transfer send(int peer, Tag tag, Bytes data) noexcept;
  [[nodiscard]] Transfer receive(int peer, Tag tag, std::span<std::byte> room) noexcept;

  /// Sends a frame to a Mailbox of the peer's. The Transfer shares the frame.
  [[nodiscard]] Transfer send(int peer, Tag tag, const Frame& frame) noexcept;

  /// Keeps the send of a frame going, with nobody to wait for it, until the network closes.
  void detach(Transfer send);

  /// The mailbox lasts as long as the network, since its receives cannot be withdrawn.
  [[nodiscard]] Mailbox& add_mailbox(int peer, Tag tag, std::size_t depth, std::size_t capacity);

  /// Waits for the transfer to end, but for no more than two of the monitor's ticks. It may also
  /// return `pending` at once, though hardly twice in a row.
  capi::Outcome nap(Transfer& transfer) noexcept;

  /// `present` until the connection breaks, and then `cut_off` or `dead`. All that crossed the
  /// connection has arrived by then.
  [[nodiscard]] p2p::Presence presence(int peer) const noexcept {
    return presences_[static_cast<std::size_t>(peer)].load();
  }

  /// Has the monitor call `work` at each tick, until the network closes.
  void on_tick(std::function<void()> work);

  /// Tells the peers, and closes all connections soon. This must follow when a transfer that its
  /// peer may have matched is dropped, since that blocks their connection for good.
  void cut() noexcept;

  /// Shortens the wait for stalled peers as the network closes.
  void hurry() noexcept { hurried_ = true; }

  /// What is left of that wait. The clock starts when this is first asked.
  [[nodiscard]] Seconds patience_left() noexcept;

 private:
  /// What the monitor has for each peer.
  struct Watch {
    int peer;
    Transfer probe;         ///< A receive that nothing matches, and so fails with its connection.
    Mailbox* closing;       ///< The peer is about to disconnect. The payload says if it is a cut.
    Mailbox* acknowledged;  ///< The peer has had this rank's `closing`, and so all before it.
    bool answered = false;
  };

  Network(const capi::GlooTable& table, capi::Gloo* gloo, int rank, int size);

  void close() noexcept;
  void mark_broken(int peer) noexcept;
  Transfer posted(capi::GlooWork* work, int peer) noexcept;

  // The monitor runs these.
  void monitor();
  void connect();
  void tick(Seconds pause);
  void probe();
  void disconnect();

  const capi::GlooTable& table_;
  capi::Gloo* const gloo_;
  const int rank_;
  ForkGuard fork_guard_;
  std::optional<ForkHooks> fork_hooks_;
  std::vector<Watch> watches_;  // Only the monitor uses this.
  std::size_t ticks_ = 0;       // Or this.

  // These are sequentially consistent. A broken presence publishes what arrived before the break.
  std::vector<std::atomic<p2p::Presence>> presences_;
  std::atomic<bool> hurried_{false};
  std::atomic<bool> cut_{false};

  std::mutex mutex_;  // Guards the rest. No transfer is posted or awaited under it.
  std::condition_variable changed_;
  int connecting_to_ = 0;  // It is `size()` once every connection has been made or has failed.
  std::optional<Error> problem_;
  std::deque<Mailbox> mailboxes_;
  std::vector<const Mailbox*> closings_;  // By rank.
  std::vector<Transfer> detached_;
  std::map<capi::GlooWork*, bool> napping_;  // Whether each nap has lasted over a tick.
  std::function<void()> on_tick_;
  std::optional<Clock::time_point> closing_since_;
  bool unused_ = false;
  bool closed_ = false;
};

}  // namespace symmem::engine

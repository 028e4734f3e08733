// Tagged messages between the ranks of a group.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/process.hpp"
#include "p2p/fabric.hpp"
#include "p2p/match_queue.hpp"

namespace symmem::p2p {

/// A message takes one of two protocols:
///
///  * Eager. A small message is sent at once. If no receive is posted for it, it waits in the
///    receiver's queue of unexpected messages, up to the fabric's window from each sender.
///  * Otherwise the sender says that it is ready to send. Once a receive matches, the receiver
///    replies that it is clear to send, and the data follows. On one host, the sender may instead
///    ask the receiver to pull the data with one copy by the kernel, and to reply when it has.
///
/// The sender times its messages to each peer, and chooses their way by that.
///
/// Memory is bounded, and an unmatched message never blocks a matched one.
///
/// Messages from one rank with one tag match receives in the order in which both were posted.
/// Whichever thread waits moves all messages along; `serve` does it while none is waiting.
/// Thread-safe.
class Engine {
 public:
  /// The caller's name for a send or a receive, whose memory it keeps until the Completion.
  using RequestId = Fabric::RequestId;

  struct Completion {
    RequestId request = 0;
    int peer = kAnyRank;
    std::optional<Error> error;
  };

  /// An eager message or a ready-to-send that no receive has matched yet.
  struct Unexpected {
    int peer;
    Packet packet;
    std::vector<std::byte> payload;
    bool adopted = false;  ///< It came to an earlier engine, so it earns its sender no credit.
  };

  explicit Engine(std::unique_ptr<Fabric> fabric);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] bool inherited() const noexcept { return fork_guard_.inherited(); }

  void send(RequestId request, int peer, std::int64_t tag, Bytes data);

  /// Sends an eager message, with no Completion, if all of it can go now. Says whether it has.
  [[nodiscard]] bool send_at_once(int peer, std::int64_t tag, Bytes data);

  /// A shorter message fills the front of `room`; a longer one is an error.
  void receive(RequestId request, int peer, std::int64_t tag, std::span<std::byte> room);

  /// Moves messages along until there is a completion to take, this request's or another's, or
  /// until the request has ended. False at the caller's timeout.
  [[nodiscard]] bool wait(RequestId request, Caller& caller);

  /// Fails a request with `why`. An unmatched receive is simply removed. Any other request is known
  /// to its peer and cannot be taken back, so this rank then does `leave(why)`.
  void withdraw(RequestId request, const Error& why);
  void withdraw_unmatched_receives(const Error& why);

  /// The ranks that are known to be so. Once this rank has left, none is known to be present.
  [[nodiscard]] std::vector<int> ranks_that_are(Presence presence);

  /// For a background thread: moves messages along whenever no other thread does. Returns true when
  /// there are completions to take or at the caller's timeout, and false once this rank has left.
  [[nodiscard]] bool serve(Caller& caller);

  [[nodiscard]] std::optional<Completion> take_completion();

  /// Fails every request, present and future, with `why`, and tells the peers.
  void leave(const Error& why);
  /// These are the two halves of `leave`. Without the second, peers take this rank for dead.
  void leave_silently(const Error& why);
  void say_farewell();

  // A group that will connect again takes these steps before `leave`, so that it loses no message
  // whose send has completed.
  /// Tells the peers that this rank has left, but goes on reading. New requests fail with `why`.
  void stop_sending(const Error& why);
  /// Reads until every peer has done the same, or gone. False at the caller's timeout.
  [[nodiscard]] bool await_last_messages(Caller& caller);
  /// Removes the whole messages that no receive has matched. The next engine can `adopt` them.
  [[nodiscard]] std::vector<Unexpected> take_unreceived();
  void adopt(std::vector<Unexpected> unreceived);

 private:
  class ForegroundCall;

  struct Send {
    int peer;
    std::int64_t tag;
    Bytes unsent;
    RequestId receive = 0;
    host::Tuners::Choice choice{};
    Clock::time_point started{};  // When its first byte was written, if it is timed.
  };

  /// A matched message that this rank has been asked to pull.
  struct Pull {
    Packet announcement;
    RequestId receive;
    std::size_t done = 0;
    Clock::duration took{};
  };

  struct Receive {
    int peer;
    std::int64_t tag;
    std::span<std::byte> room;                 // Once matched: what is still to be filled.
    MatchQueue<RequestId>::Position posted{};  // Its place in posted_, until it is matched.
  };

  /// The packet that is going out to a peer. A fabric may take it a part at a time.
  struct Outgoing {
    Packet packet;
    Bytes payload{};
    host::Way way{};
    std::size_t written = 0;

    /// An eager message goes in short chunks, so that its receiver can start at once. Its sender
    /// never waits for the receiver, and so could not measure that gain.
    static host::Way eager_way(host::Way chosen) noexcept {
      return {.to_peer = chosen.to_peer, .short_chunks = true};
    }

    [[nodiscard]] std::array<Bytes, 3> rest() const noexcept;
  };

  /// The packet that is coming in.
  struct Incoming {
    Packet packet{};
    std::size_t read = 0;
    std::span<std::byte> payload{};      // The payload's destination.
    std::optional<RequestId> receive{};  // The receive whose room that is, if any.
    std::vector<std::byte> buffer{};     // The destination if no receive takes it.
  };

  /// The packets and flow control between this rank and one peer.
  struct PeerState {
    std::optional<Outgoing> out{};
    Incoming in{};
    std::deque<Packet> replies{};
    std::deque<RequestId> unannounced{};
    std::deque<RequestId> cleared{};
    std::list<Pull> pulls{};
    bool can_pull = true;  // False once the peer has failed to pull a message of ours.
    // Flow control counts bytes of eager packets. The peer may still hold `unmatched` of ours, and
    // we have yet to give it credit for `owed` of its own.
    std::size_t unmatched = 0;
    std::size_t owed = 0;
    std::optional<Presence> departure{};
  };

  [[nodiscard]] PeerState& state_of(int rank) { return peers_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] int size() const noexcept { return fabric_->size; }
  void check_postable(int peer) const;

  template <class Done>
  bool advance_until(Caller& caller, const Done& done);

  // These need the mutex.
  bool advance();
  bool finish_carried();
  bool read_from(int rank);
  bool pull_from(int rank);
  bool write_to(int rank);
  void end_write(int rank, const Packet& packet);
  void begin_arrival(int rank);
  void end_arrival(int rank);
  std::optional<Outgoing> next_packet(int rank);
  [[nodiscard]] host::Tuners::Choice choose_way(int rank, std::size_t nbytes);
  [[nodiscard]] bool may_go_eagerly(int rank, std::size_t nbytes);
  bool match(RequestId request, int rank, const Packet& packet, bool adopted = false);
  void deliver(RequestId request, const Unexpected& message);
  void notice_departures();
  void fail_all_with(int rank, const Error& why);
  void fail_everything(const Error& why);
  void send_farewell(const Error& why);
  void finish(RequestId request, std::optional<Error> error = std::nullopt);
  [[nodiscard]] bool pending(RequestId request) const;

  ForkGuard fork_guard_;
  const std::unique_ptr<Fabric> fabric_;
  const int rank_;

  // This guards what follows, down to the atomics. It is held while waiting only as the rank
  // leaves.
  std::mutex mutex_;
  std::vector<PeerState> peers_;
  std::unordered_map<RequestId, Send> sends_;
  std::unordered_map<RequestId, Receive> receives_;
  MatchQueue<RequestId> posted_;
  MatchQueue<Unexpected> unexpected_;
  std::deque<Completion> completions_;
  host::Tuners tuners_;
  std::optional<Error> stopped_;  // Why this rank writes no more.
  bool left_ = false;             // Whether it reads no more either.
  bool said_farewell_ = false;

  // Peers read this after each pull. It is cleared before this rank gives up its sends, and that is
  // sequentially consistent, so no pull succeeds from memory that may have been reused.
  std::atomic<std::uint64_t> pull_token_{host::random_word() | 1U};

  // These tell `serve` when to work. It sets `parked_`, and then sleeps unless `calls_ended_` has
  // changed; a ForegroundCall adds to `calls_ended_`, and then reads `parked_`. All are
  // sequentially consistent, so `serve` sees the new count or else the call sees the flag.
  std::atomic<int> foreground_calls_{0};
  std::atomic<std::uint32_t> calls_ended_{0};
  std::atomic<bool> parked_{false};
  int quiet_ticks_ = 0;  // Only `serve` uses it.
};

}  // namespace symmem::p2p

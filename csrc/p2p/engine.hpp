// Tagged messages between the ranks of a group on one host.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/process.hpp"
#include "host/doorbell.hpp"
#include "host/peer.hpp"
#include "p2p/match_queue.hpp"
#include "p2p/ring.hpp"

namespace symmem::p2p {

/// A shared file has a Ring for each ordered pair of ranks. A message takes one of two protocols:
///
///  * Eager. A small message is sent at once. If no receive is posted for it, it waits in the
///    receiver's queue of unexpected messages, up to one ring's worth from each sender.
///  * Otherwise the sender says that it is ready to send. Once a receive matches, the receiver
///    replies that it is clear to send, and the data streams through the ring.
///
/// So memory is bounded, and an unmatched message never blocks a matched one.
///
/// Messages from one rank with one tag match receives in the order in which both were posted.
/// Whichever thread waits moves all messages along; `serve` does it while none is waiting.
/// Thread-safe.
class Engine {
 public:
  /// The caller's name for a send or a receive, whose memory it keeps until the Completion.
  using RequestId = std::uint64_t;

  struct Completion {
    RequestId request = 0;
    int peer = kAnyRank;
    std::optional<Error> error;
  };

  /// Each rank's share of the file.
  static std::size_t bytes_per_rank(std::size_t ranks) noexcept;
  static host::SharedFile create_file(std::size_t ranks);

  /// `peers` is in rank order, with null in this rank's own place.
  Engine(std::vector<std::shared_ptr<host::Peer>> peers, const host::SharedFile& file);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() = default;

  [[nodiscard]] bool inherited() const noexcept { return fork_guard_.inherited(); }

  void send(RequestId request, int peer, std::int64_t tag, Bytes data);

  /// A shorter message fills the front of `room`; a longer one is an error.
  void receive(RequestId request, int peer, std::int64_t tag, std::span<std::byte> room);

  /// Moves messages along until there is a completion to take, this request's or another's, or
  /// until the request has ended. False at the caller's timeout.
  [[nodiscard]] bool wait(RequestId request, Caller& caller);

  /// Fails a request with `why`. An unmatched receive is simply removed. Any other request is known
  /// to its peer and cannot be taken back, so this rank then does `leave(why)`.
  void withdraw(RequestId request, const Error& why);

  /// For a background thread: moves messages along whenever no other thread does. Returns true when
  /// there are completions to take or at the caller's timeout, and false once this rank has left.
  [[nodiscard]] bool serve(Caller& caller);

  [[nodiscard]] std::optional<Completion> take_completion();

  /// Fails every request, present and future, with `why`, and tells the peers.
  void leave(const Error& why);

 private:
  enum class Presence : std::uint8_t { present, left, gave_up };
  struct RankStatus;
  class ForegroundCall;

  struct Send {
    int peer;
    std::int64_t tag;
    Bytes unsent;
    RequestId receive = 0;
  };

  struct Receive {
    int peer;
    std::int64_t tag;
    std::span<std::byte> room;                 // Once matched: what is still to be filled.
    MatchQueue<RequestId>::Position posted{};  // Its place in posted_, until it is matched.
  };

  /// An eager message or a ready-to-send that no receive has matched yet.
  struct Unexpected {
    int peer;
    Packet packet;
    std::vector<std::byte> payload;
  };

  struct Pair {
    std::shared_ptr<host::Peer> peer;
    RankStatus* status;
    Ring out;
    Ring in;
    std::deque<Packet> replies{};
    std::deque<RequestId> unannounced{};
    std::deque<RequestId> cleared{};
    // Bytes sent eagerly. Minus out.matched(), it bounds the peer's queue of unexpected messages.
    std::uint64_t sent_eagerly = 0;
  };

  [[nodiscard]] Pair& pair(int rank) { return pairs_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] int size() const noexcept { return static_cast<int>(pairs_.size()); }
  void check_postable(int peer) const;

  template <class Done>
  bool advance_until(Caller& caller, const Done& done);

  // These need the mutex.
  bool advance();
  bool read_from(int rank);
  bool write_to(int rank);
  bool announce(Pair& to, RequestId request);
  void arrive(int rank, const Packet& packet);
  std::optional<std::span<std::byte>> match(RequestId request, int rank, const Packet& packet);
  void notice_departures();
  void fail_all_with(int rank, const Error& why);
  void leave_locked(const Error& why);
  void finish(RequestId request, std::optional<Error> error = std::nullopt);
  [[nodiscard]] bool pending(RequestId request) const;

  ForkGuard fork_guard_;
  int rank_;
  host::MappedRange mapped_;

  std::mutex mutex_;  // Guards what follows, down to the atomics. Never held while waiting.
  std::vector<Pair> pairs_;
  std::unordered_map<RequestId, Send> sends_;
  std::unordered_map<RequestId, Receive> receives_;
  MatchQueue<RequestId> posted_;
  MatchQueue<Unexpected> unexpected_;
  std::deque<Completion> completions_;
  std::optional<Error> left_;

  // These tell `serve` when to work. It sets `parked_`, and then sleeps unless `calls_ended_` has
  // changed; a ForegroundCall adds to `calls_ended_`, and then reads `parked_`. All are
  // sequentially consistent, so either `serve` sees the new count or the call sees the flag and
  // wakes it.
  std::atomic<int> foreground_calls_{0};
  std::atomic<std::uint32_t> calls_ended_{0};
  std::atomic<bool> parked_{false};
  int quiet_ticks_ = 0;  // Only `serve` uses it.
};

}  // namespace symmem::p2p

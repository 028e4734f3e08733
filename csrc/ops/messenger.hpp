// Tagged messages between the ranks of a group on one host.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/process.hpp"
#include "host/doorbell.hpp"
#include "host/peer.hpp"
#include "ops/message_ring.hpp"

namespace symmem::ops {

/// A shared file has a Ring for each ordered pair of ranks. A small message travels whole, and
/// waits in the receiver's memory if it comes early, up to one ring's worth from each sender. Any
/// other is offered, and streams through the ring once a receive has matched it. So memory is
/// bounded, and a message that nobody wants yet never holds up one that somebody does.
///
/// Messages from one rank with one tag match receives in the order in which both were posted.
/// Whichever thread waits moves all messages along; `serve` does it while none is waiting.
/// Thread-safe.
class Messenger {
 public:
  /// The caller's name for a send or a receive, whose memory it keeps until the Outcome.
  using Ticket = std::uint64_t;
  static constexpr int kAnyRank = -1;

  struct Outcome {
    Ticket ticket = 0;
    int peer = kAnyRank;
    std::optional<Error> error;
  };

  /// Each rank's share of the file.
  static std::size_t bytes_per_rank(std::size_t ranks) noexcept;
  static host::SharedFile create_file(std::size_t ranks);

  /// `peers` is in rank order, with null in this rank's own place.
  Messenger(std::vector<std::shared_ptr<host::Peer>> peers, const host::SharedFile& file);
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;
  ~Messenger() = default;

  [[nodiscard]] bool inherited() const noexcept { return birthplace_.inherited(); }

  void send(Ticket ticket, int peer, std::int64_t tag, Bytes data);

  /// A shorter message fills the front of `room`; a longer one is an error.
  void receive(Ticket ticket, int peer, std::int64_t tag, std::span<std::byte> room);

  /// Says whether the ticket had its Outcome before the caller's timeout.
  [[nodiscard]] bool wait(Ticket ticket, Caller& caller);

  /// Fails a ticket with `why`. Unless it is a receive that nothing has matched, the peer knows of
  /// it already, so this rank leaves.
  void withdraw(Ticket ticket, const Error& why);

  /// For a background thread: moves messages along whenever no other thread does. Returns true when
  /// there are outcomes to take, and false once this rank has left.
  [[nodiscard]] bool serve(Caller& caller);

  [[nodiscard]] std::vector<Outcome> take_outcomes();

  /// Fails every ticket, present and future, with `why`, and tells the peers.
  void leave(const Error& why);

 private:
  enum class Presence : std::uint8_t { present, left, gave_up };
  struct Desk;
  class Visit;

  struct Send {
    int peer;
    std::int64_t tag;
    Bytes unsent;
    Ticket receive = 0;
  };

  struct Receive {
    int peer;
    std::int64_t tag;
    std::span<std::byte> room;  // Once matched: what is still to be filled.
  };

  /// A whole message or an offer that no receive has matched yet.
  struct Early {
    int peer;
    Frame frame;
    std::vector<std::byte> payload;
  };

  struct Pair {
    std::shared_ptr<host::Peer> peer;
    Desk* desk;
    Ring out;
    Ring in;
    std::deque<Frame> answers{};
    std::deque<Ticket> unannounced{};
    std::deque<Ticket> accepted{};
    std::uint64_t sent_whole = 0;  // The counterpart of out.matched().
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
  bool announce(Pair& to, Ticket ticket);
  void arrive(int rank, const Frame& frame);
  std::optional<std::span<std::byte>> match(Ticket ticket, int rank, const Frame& frame);
  void notice_departures();
  void fail_all_with(int rank, const Error& why);
  void leave_locked(const Error& why);
  void finish(Ticket ticket, std::optional<Error> error = std::nullopt);
  [[nodiscard]] bool pending(Ticket ticket) const;

  Birthplace birthplace_;
  int rank_;
  host::Window window_;

  std::mutex mutex_;  // Guards what follows, down to the atomics. Never held while waiting.
  std::vector<Pair> pairs_;
  std::unordered_map<Ticket, Send> sends_;
  std::unordered_map<Ticket, Receive> receives_;
  std::list<Ticket> unmatched_;
  std::list<Early> early_;
  std::vector<Outcome> outcomes_;
  std::optional<Error> left_;

  // These only tell `serve` when to work. Sequentially consistent, so that a visit that ends either
  // sees it parked or is seen by it.
  std::atomic<int> visitors_{0};
  std::atomic<std::uint32_t> visits_{0};
  std::atomic<bool> parked_{false};
};

}  // namespace symmem::ops

#include "ops/messenger.hpp"

#include <bit>

namespace symmem::ops {
namespace {

using Kind = Frame::Kind;

// While messages are being posted, `serve` looks in this often rather than be woken for each, so
// that a send or receive which is waited for at once involves no second thread.
constexpr std::chrono::milliseconds kTick{1};
constexpr int kQuietTicksBeforeParking = 100;
constexpr Seconds kInspectEvery{50e-3};

std::size_t ring_bytes(std::size_t ranks) noexcept {
  constexpr std::size_t kKiB = 1024;
  return std::clamp(std::bit_floor(2048 * kKiB / ranks), 32 * kKiB, 256 * kKiB);
}

/// The part of a rank's share that precedes its rings: its Desk, then their Cursors.
std::size_t front_bytes(std::size_t ranks) noexcept {
  return round_up((ranks + 1) * sizeof(Ring::Cursors), 4096);
}

Error too_long(int sender, int receiver, const Frame& message, std::size_t room) {
  return Error(ErrorKind::asymmetry, "a message is longer than its receive:\n  rank ", sender,
               ": send(", message.nbytes, " bytes, tag ", message.tag, ")\n  rank ", receiver,
               ": recv(", room, " bytes, tag ", message.tag, ")");
}

}  // namespace

struct Messenger::Desk {
  host::Doorbell doorbell;
  // Sequentially consistent: whoever sees that the rank has gone also sees its last frames.
  std::atomic<Presence> presence;
};

/// A call other than `serve`, which stands aside meanwhile.
class Messenger::Visit {
 public:
  explicit Visit(Messenger& messenger) noexcept : messenger_(messenger) { ++messenger_.visitors_; }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    --messenger_.visitors_;
    ++messenger_.visits_;
    if (messenger_.parked_) host::futex_wake_all(messenger_.visits_);
  }

 private:
  Messenger& messenger_;
};

std::size_t Messenger::bytes_per_rank(std::size_t ranks) noexcept {
  static_assert(sizeof(Desk) <= sizeof(Ring::Cursors));
  return front_bytes(ranks) + (ranks * ring_bytes(ranks));
}

host::SharedFile Messenger::create_file(std::size_t ranks) {
  const std::size_t size = ranks * bytes_per_rank(ranks);
  host::SharedFile file = host::SharedFile::create("symmem-messages", size);
  if (host::overcommit_is_off()) file.commit(0, size);
  return file;
}

Messenger::Messenger(std::vector<std::shared_ptr<host::Peer>> peers, const host::SharedFile& file)
    : rank_(static_cast<int>(std::ranges::find(peers, nullptr) - peers.begin())),
      window_(file, 0, peers.size() * bytes_per_rank(peers.size())) {
  const std::size_t ranks = peers.size();
  const auto share = [&](std::size_t of) { return window_.base() + (of * bytes_per_rank(ranks)); };
  const auto ring = [&](std::size_t from, std::size_t to) {
    return Ring(reinterpret_cast<Ring::Cursors*>(share(to))[1 + from],
                {share(to) + front_bytes(ranks) + (from * ring_bytes(ranks)), ring_bytes(ranks)});
  };
  const auto self = static_cast<std::size_t>(rank_);
  for (std::size_t other = 0; other < ranks; ++other) {
    pairs_.push_back({std::move(peers[other]), reinterpret_cast<Desk*>(share(other)),
                      ring(self, other), ring(other, self)});
  }
}

void Messenger::check_postable(int peer) const {
  if (left_) throw Error(*left_);
  if (peer < 0 || peer >= size()) {
    throw Error(ErrorKind::invalid_argument, "the peer is rank ", peer,
                ", but the group has ranks 0 to ", size() - 1);
  }
}

void Messenger::send(Ticket ticket, int peer, std::int64_t tag, Bytes data) {
  const Visit visit(*this);
  const std::scoped_lock lock(mutex_);
  check_postable(peer);
  sends_.emplace(ticket, Send{peer, tag, data});
  pair(peer).unannounced.push_back(ticket);
  if (pair(peer).desk->presence != Presence::present) notice_departures();
  write_to(peer);
}

void Messenger::receive(Ticket ticket, int peer, std::int64_t tag, std::span<std::byte> room) {
  const Visit visit(*this);
  const std::scoped_lock lock(mutex_);
  check_postable(peer == kAnyRank ? rank_ : peer);
  receives_.emplace(ticket, Receive{peer, tag, room});
  const auto early = std::ranges::find_if(early_, [&](const Early& message) {
    return message.frame.tag == tag && (peer == kAnyRank || peer == message.peer);
  });
  if (early == early_.end()) {
    unmatched_.push_back(ticket);
  } else {
    if (const auto to = match(ticket, early->peer, early->frame)) {
      std::ranges::copy(early->payload, to->data());
    }
    early_.erase(early);
  }
  advance();
}

/// Pairs a receive with a message. If that is whole and fits, returns where its payload must be
/// copied before the mutex is released.
std::optional<std::span<std::byte>> Messenger::match(Ticket ticket, int rank, const Frame& frame) {
  Receive& receive = receives_.at(ticket);
  receive.peer = rank;
  const std::size_t room = receive.room.size();
  const bool fits = frame.nbytes <= room;
  if (frame.kind == Kind::whole) {
    pair(rank).in.matched().fetch_add(Ring::footprint(frame.length), std::memory_order_relaxed);
  } else {
    pair(rank).answers.push_back({.kind = fits ? Kind::accept : Kind::decline,
                                  .nbytes = room,
                                  .send = frame.send,
                                  .receive = ticket});
  }
  if (!fits) {
    finish(ticket, too_long(rank, rank_, frame, room));
    return std::nullopt;
  }
  const std::span to = receive.room = receive.room.first(frame.nbytes);
  if (frame.kind == Kind::offer) return std::nullopt;
  finish(ticket);
  return to;
}

/// Does what can be done without waiting, and says whether there was anything.
bool Messenger::advance() {
  if (left_) return false;
  bool moved = false;
  for (int rank = 0; rank < size(); ++rank) {
    moved = read_from(rank) || moved;
    moved = write_to(rank) || moved;
  }
  return moved;
}

/// Reads one ring's worth at most, so that a busy peer cannot starve the others.
bool Messenger::read_from(int rank) {
  Pair& from = pair(rank);
  std::size_t read = 0;
  while (read < from.in.capacity() && !from.in.empty()) {
    const Frame frame = from.in.front();
    arrive(rank, frame);
    from.in.pop(frame);
    from.desk->doorbell.ring();
    read += Ring::footprint(frame.length);
  }
  return read != 0;
}

void Messenger::arrive(int rank, const Frame& frame) {
  Pair& from = pair(rank);
  switch (frame.kind) {
    case Kind::whole:
    case Kind::offer: {
      const auto wanted = std::ranges::find_if(unmatched_, [&](Ticket ticket) {
        const Receive& receive = receives_.at(ticket);
        return receive.tag == frame.tag && (receive.peer == kAnyRank || receive.peer == rank);
      });
      if (wanted == unmatched_.end()) {
        early_.push_back({rank, frame, std::vector<std::byte>(frame.length)});
        from.in.copy_payload(early_.back().payload);
      } else {
        if (const auto to = match(*wanted, rank, frame)) from.in.copy_payload(*to);
        unmatched_.erase(wanted);
      }
      return;
    }
    case Kind::accept:
      sends_.at(frame.send).receive = frame.receive;
      from.accepted.push_back(frame.send);
      return;
    case Kind::decline: {
      const Send& send = sends_.at(frame.send);
      const Frame offer{.tag = send.tag, .nbytes = send.unsent.size()};
      finish(frame.send, too_long(rank_, rank, offer, frame.nbytes));
      return;
    }
    case Kind::piece: {
      std::span<std::byte>& room = receives_.at(frame.receive).room;
      from.in.copy_payload(room.first(frame.length));
      room = room.subspan(frame.length);
      if (room.empty()) finish(frame.receive);
      return;
    }
  }
}

bool Messenger::write_to(int rank) {
  Pair& to = pair(rank);
  bool moved = false;
  const auto wrote = [&] {
    to.desk->doorbell.ring();
    moved = true;
  };
  for (; !to.answers.empty() && to.out.push(to.answers.front()); wrote()) to.answers.pop_front();
  for (; !to.unannounced.empty() && announce(to, to.unannounced.front()); wrote()) {
    to.unannounced.pop_front();
  }
  for (std::size_t written = 0; written < to.out.capacity() && !to.accepted.empty(); wrote()) {
    Send& send = sends_.at(to.accepted.front());
    const Bytes piece = send.unsent.first(std::min(send.unsent.size(), to.out.longest_payload()));
    if (!to.out.push({.kind = Kind::piece, .receive = send.receive}, piece)) break;
    written += Ring::footprint(piece.size());
    send.unsent = send.unsent.subspan(piece.size());
    if (send.unsent.empty()) {
      finish(to.accepted.front());
      to.accepted.pop_front();
    }
  }
  return moved;
}

bool Messenger::announce(Pair& to, Ticket ticket) {
  const Send& send = sends_.at(ticket);
  Frame frame{.kind = Kind::offer, .tag = send.tag, .nbytes = send.unsent.size(), .send = ticket};
  const std::uint64_t sent_whole = to.sent_whole + Ring::footprint(frame.nbytes);
  if (frame.nbytes > to.out.longest_payload() ||
      sent_whole - to.out.matched().load(std::memory_order_relaxed) > to.out.capacity()) {
    return to.out.push(frame);
  }
  frame.kind = Kind::whole;
  if (!to.out.push(frame, send.unsent)) return false;
  to.sent_whole = sent_whole;
  finish(ticket);
  return true;
}

/// Says whether `done()`, which runs under the mutex, came true before the caller's timeout.
template <class Done>
bool Messenger::advance_until(Caller& caller, const Done& done) {
  const Clock::time_point start = Clock::now();
  Clock::time_point inspected = start;
  bool finished = false;
  const auto stirred = [&] {
    const std::scoped_lock lock(mutex_);
    const bool moved = !done() && advance();
    finished = done();
    return finished || moved || Clock::now() - start >= caller.timeout();
  };
  const auto inspect = [&] {
    const std::scoped_lock lock(mutex_);
    notice_departures();
    inspected = Clock::now();
  };
  while (pair(rank_).desk->doorbell.wait(caller, stirred, inspect) && !finished &&
         Clock::now() - start < caller.timeout()) {
    // Steady traffic keeps the doorbell from ever sleeping, and so from doing these.
    caller.will_block();
    if (Clock::now() - inspected > kInspectEvery) {
      caller.check_interrupt();
      inspect();
    }
  }
  return finished;
}

bool Messenger::wait(Ticket ticket, Caller& caller) {
  const Visit visit(*this);
  return advance_until(caller, [&] { return !pending(ticket); });
}

bool Messenger::serve(Caller& caller) {
  caller.will_block();
  const auto unneeded = [&] {
    const auto answered = [](const Pair& other) { return other.answers.empty(); };
    return visitors_ != 0 || !outcomes_.empty() ||
           (sends_.empty() && receives_.empty() && std::ranges::all_of(pairs_, answered));
  };
  for (int quiet = 0;;) {
    const std::uint32_t visits = visits_;
    if (visitors_ == 0) {
      if (!advance_until(caller, unneeded)) continue;
      const std::scoped_lock lock(mutex_);
      if (left_) return false;
      if (!outcomes_.empty()) return true;
    }
    if (quiet < kQuietTicksBeforeParking) {
      std::this_thread::sleep_for(kTick);
    } else {
      parked_ = true;
      host::futex_wait(visits_, visits, std::chrono::hours(1));
      parked_ = false;
    }
    quiet = visits_ == visits ? quiet + 1 : 0;
  }
}

void Messenger::notice_departures() {
  if (left_) return;
  int gone = 0;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == rank_) continue;
    const bool dead = pair(rank).peer->dead();
    const Presence presence = pair(rank).desk->presence;
    if (!dead && presence == Presence::present) continue;
    read_from(rank);  // What it sent before it went is still good.
    Error why(ErrorKind::peer_lost, "rank ", rank, " exited or was killed");
    if (presence == Presence::left) {
      why = Error(ErrorKind::peer_lost, "rank ", rank, " has left the group");
    } else if (presence == Presence::gave_up) {
      why = Error(ErrorKind::peer_timeout, "rank ", rank, " timed out or was interrupted");
    }
    fail_all_with(rank, why);
    // One that left in good order has sent all that it meant to, so another may yet be the source.
    if (++gone == size() - 1 || presence != Presence::left) {
      advance();
      fail_all_with(kAnyRank, why);
    }
  }
}

void Messenger::fail_all_with(int rank, const Error& why) {
  std::vector<Ticket> tickets;
  for (const auto& [ticket, send] : sends_) {
    if (send.peer == rank) tickets.push_back(ticket);
  }
  for (const auto& [ticket, receive] : receives_) {
    if (receive.peer == rank) tickets.push_back(ticket);
  }
  for (const Ticket ticket : tickets) finish(ticket, why);
  unmatched_.remove_if([&](Ticket ticket) { return !pending(ticket); });
  if (rank == kAnyRank) return;
  pair(rank).answers.clear();
  pair(rank).unannounced.clear();
  pair(rank).accepted.clear();
}

void Messenger::withdraw(Ticket ticket, const Error& why) {
  const Visit visit(*this);
  const std::scoped_lock lock(mutex_);
  if (!pending(ticket)) return;
  const bool unknown_to_peers = unmatched_.remove(ticket) != 0;
  finish(ticket, why);
  if (unknown_to_peers) return;
  leave_locked(Error(why.kind(), "this group takes no more messages; create a new one. Earlier, ",
                     "a send or receive on rank ", rank_, " timed out or was interrupted"));
}

void Messenger::leave(const Error& why) {
  const Visit visit(*this);
  const std::scoped_lock lock(mutex_);
  leave_locked(why);
}

void Messenger::leave_locked(const Error& why) {
  if (left_) return;
  left_ = why;
  for (int rank = kAnyRank; rank < size(); ++rank) fail_all_with(rank, why);
  early_.clear();
  const bool gave_up = why.kind() == ErrorKind::peer_timeout;
  pair(rank_).desk->presence = gave_up ? Presence::gave_up : Presence::left;
  for (const Pair& other : pairs_) other.desk->doorbell.ring();
}

void Messenger::finish(Ticket ticket, std::optional<Error> error) {
  const auto send = sends_.find(ticket);
  const int peer = send == sends_.end() ? receives_.at(ticket).peer : send->second.peer;
  outcomes_.push_back({ticket, peer, std::move(error)});
  sends_.erase(ticket);
  receives_.erase(ticket);
}

bool Messenger::pending(Ticket ticket) const {
  return sends_.contains(ticket) || receives_.contains(ticket);
}

std::vector<Messenger::Outcome> Messenger::take_outcomes() {
  const Visit visit(*this);
  const std::scoped_lock lock(mutex_);
  return std::exchange(outcomes_, {});
}

}  // namespace symmem::ops

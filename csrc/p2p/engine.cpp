#include "p2p/engine.hpp"

#include <bit>

namespace symmem::p2p {
namespace {

using Kind = Packet::Kind;

// While messages are being posted, the background thread polls at this interval instead of being
// woken for each. A send or receive that is waited for at once then costs no wake-up.
constexpr std::chrono::milliseconds kTick{1};
constexpr int kQuietTicksBeforeParking = 100;
constexpr Seconds kInspectEvery{50e-3};

std::size_t ring_bytes(std::size_t ranks) noexcept {
  constexpr std::size_t kKiB = 1024;
  return std::clamp(std::bit_floor(2048 * kKiB / ranks), 32 * kKiB, 256 * kKiB);
}

/// The part of a rank's share that precedes its rings: its RankStatus, then their Cursors.
std::size_t front_bytes(std::size_t ranks) noexcept {
  return round_up((ranks + 1) * sizeof(Ring::Cursors), 4096);
}

Error too_long(int sender, int receiver, const Packet& message, std::size_t room) {
  return Error(ErrorKind::asymmetry, "a message is longer than its receive:\n  rank ", sender,
               ": send(", message.nbytes, " bytes, tag ", message.tag, ")\n  rank ", receiver,
               ": recv(", room, " bytes, tag ", message.tag, ")");
}

}  // namespace

struct Engine::RankStatus {
  host::Doorbell doorbell;
  // Sequentially consistent: whoever sees that the rank has gone also sees its last packets.
  std::atomic<Presence> presence;
};

/// Marks a call from a user's thread. The background thread in `serve` does nothing meanwhile.
class Engine::ForegroundCall {
 public:
  explicit ForegroundCall(Engine& engine) noexcept : engine_(engine) {
    ++engine_.foreground_calls_;
  }
  ForegroundCall(const ForegroundCall&) = delete;
  ForegroundCall& operator=(const ForegroundCall&) = delete;
  ~ForegroundCall() {
    --engine_.foreground_calls_;
    ++engine_.calls_ended_;
    if (engine_.parked_) host::futex_wake_all(engine_.calls_ended_);
  }

 private:
  Engine& engine_;
};

std::size_t Engine::bytes_per_rank(std::size_t ranks) noexcept {
  static_assert(sizeof(RankStatus) <= sizeof(Ring::Cursors));
  return front_bytes(ranks) + (ranks * ring_bytes(ranks));
}

host::SharedFile Engine::create_file(std::size_t ranks) {
  const std::size_t size = ranks * bytes_per_rank(ranks);
  host::SharedFile file = host::SharedFile::create("symmem-messages", size);
  if (host::overcommit_is_off()) file.commit(0, size);
  return file;
}

Engine::Engine(std::vector<std::shared_ptr<host::Peer>> peers, const host::SharedFile& file)
    : rank_(static_cast<int>(std::ranges::find(peers, nullptr) - peers.begin())),
      mapped_(file, 0, peers.size() * bytes_per_rank(peers.size())) {
  const std::size_t ranks = peers.size();
  const auto share = [&](std::size_t of) { return mapped_.base() + (of * bytes_per_rank(ranks)); };
  const auto ring = [&](std::size_t from, std::size_t to) {
    return Ring(reinterpret_cast<Ring::Cursors*>(share(to))[1 + from],
                {share(to) + front_bytes(ranks) + (from * ring_bytes(ranks)), ring_bytes(ranks)});
  };
  const auto self = static_cast<std::size_t>(rank_);
  for (std::size_t other = 0; other < ranks; ++other) {
    pairs_.push_back({std::move(peers[other]), reinterpret_cast<RankStatus*>(share(other)),
                      ring(self, other), ring(other, self)});
  }
}

void Engine::check_postable(int peer) const {
  if (left_) throw Error(*left_);
  if (peer < 0 || peer >= size()) {
    throw Error(ErrorKind::invalid_argument, "the peer is rank ", peer,
                ", but the group has ranks 0 to ", size() - 1);
  }
}

void Engine::send(RequestId request, int peer, std::int64_t tag, Bytes data) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  check_postable(peer);
  sends_.emplace(request, Send{peer, tag, data});
  pair(peer).unannounced.push_back(request);
  if (pair(peer).status->presence != Presence::present) notice_departures();
  write_to(peer);
}

void Engine::receive(RequestId request, int peer, std::int64_t tag, std::span<std::byte> room) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  check_postable(peer == kAnyRank ? rank_ : peer);
  Receive& receive = receives_.emplace(request, Receive{peer, tag, room}).first->second;
  if (const std::optional<Unexpected> unexpected = unexpected_.pop(tag, peer)) {
    if (const auto to = match(request, unexpected->peer, unexpected->packet)) {
      std::ranges::copy(unexpected->payload, to->data());
    }
  } else {
    receive.posted = posted_.push(tag, peer, request);
  }
  advance();
}

/// Pairs a receive with a message. For an eager one that fits, returns the place for its payload,
/// which the caller must copy there before it unlocks the mutex.
std::optional<std::span<std::byte>> Engine::match(RequestId request, int rank,
                                                  const Packet& packet) {
  Receive& receive = receives_.at(request);
  receive.peer = rank;
  const std::size_t room = receive.room.size();
  const bool fits = packet.nbytes <= room;
  if (packet.kind == Kind::eager) {
    pair(rank).in.matched().fetch_add(Ring::footprint(packet.length), std::memory_order_relaxed);
  } else {
    pair(rank).replies.push_back({.kind = fits ? Kind::clear_to_send : Kind::reject,
                                  .nbytes = room,
                                  .send = packet.send,
                                  .receive = request});
  }
  if (!fits) {
    finish(request, too_long(rank, rank_, packet, room));
    return std::nullopt;
  }
  const std::span to = receive.room = receive.room.first(packet.nbytes);
  if (packet.kind == Kind::ready_to_send) return std::nullopt;
  finish(request);
  return to;
}

/// Does what can be done without waiting, and says whether there was anything.
bool Engine::advance() {
  if (left_) return false;
  bool moved = false;
  for (int rank = 0; rank < size(); ++rank) {
    moved = read_from(rank) || moved;
    moved = write_to(rank) || moved;
  }
  return moved;
}

/// Reads one ring's worth at most, so that a busy peer cannot starve the others.
bool Engine::read_from(int rank) {
  Pair& from = pair(rank);
  std::size_t read = 0;
  while (read < from.in.capacity() && !from.in.empty()) {
    const Packet packet = from.in.front();
    arrive(rank, packet);
    from.in.pop(packet);
    from.status->doorbell.ring();
    read += Ring::footprint(packet.length);
  }
  return read != 0;
}

void Engine::arrive(int rank, const Packet& packet) {
  Pair& from = pair(rank);
  switch (packet.kind) {
    case Kind::eager:
    case Kind::ready_to_send: {
      if (const std::optional<RequestId> request = posted_.pop(packet.tag, rank)) {
        if (const auto to = match(*request, rank, packet)) from.in.copy_payload(*to);
      } else {
        Unexpected message{rank, packet, std::vector<std::byte>(packet.length)};
        from.in.copy_payload(message.payload);
        unexpected_.push(packet.tag, rank, std::move(message));
      }
      return;
    }
    case Kind::clear_to_send:
      sends_.at(packet.send).receive = packet.receive;
      from.cleared.push_back(packet.send);
      return;
    case Kind::reject: {
      const Send& send = sends_.at(packet.send);
      const Packet announced{.tag = send.tag, .nbytes = send.unsent.size()};
      finish(packet.send, too_long(rank_, rank, announced, packet.nbytes));
      return;
    }
    case Kind::data: {
      std::span<std::byte>& room = receives_.at(packet.receive).room;
      from.in.copy_payload(room.first(packet.length));
      room = room.subspan(packet.length);
      if (room.empty()) finish(packet.receive);
      return;
    }
  }
}

bool Engine::write_to(int rank) {
  Pair& to = pair(rank);
  bool moved = false;
  const auto wrote = [&] {
    to.status->doorbell.ring();
    moved = true;
  };
  for (; !to.replies.empty() && to.out.push(to.replies.front()); wrote()) to.replies.pop_front();
  for (; !to.unannounced.empty() && announce(to, to.unannounced.front()); wrote()) {
    to.unannounced.pop_front();
  }
  for (std::size_t written = 0; written < to.out.capacity() && !to.cleared.empty(); wrote()) {
    Send& send = sends_.at(to.cleared.front());
    const Bytes chunk = send.unsent.first(std::min(send.unsent.size(), to.out.longest_payload()));
    if (!to.out.push({.kind = Kind::data, .receive = send.receive}, chunk)) break;
    written += Ring::footprint(chunk.size());
    send.unsent = send.unsent.subspan(chunk.size());
    if (send.unsent.empty()) {
      finish(to.cleared.front());
      to.cleared.pop_front();
    }
  }
  return moved;
}

bool Engine::announce(Pair& to, RequestId request) {
  const Send& send = sends_.at(request);
  Packet packet{
      .kind = Kind::ready_to_send, .tag = send.tag, .nbytes = send.unsent.size(), .send = request};
  const std::uint64_t sent_eagerly = to.sent_eagerly + Ring::footprint(packet.nbytes);
  if (packet.nbytes > to.out.longest_payload() ||
      sent_eagerly - to.out.matched().load(std::memory_order_relaxed) > to.out.capacity()) {
    return to.out.push(packet);
  }
  packet.kind = Kind::eager;
  if (!to.out.push(packet, send.unsent)) return false;
  to.sent_eagerly = sent_eagerly;
  finish(request);
  return true;
}

/// Says whether `done()`, which runs under the mutex, came true before the caller's timeout.
template <class Done>
bool Engine::advance_until(Caller& caller, const Done& done) {
  std::optional<Clock::time_point> inspected;
  bool finished = false;
  const auto progressed = [&] {
    const std::scoped_lock lock(mutex_);
    const bool moved = !done() && advance();
    finished = done();
    return finished || moved;
  };
  const auto inspect = [&] {
    const std::scoped_lock lock(mutex_);
    notice_departures();
    inspected = Clock::now();
  };
  while (pair(rank_).status->doorbell.wait(caller, progressed, inspect) && !finished &&
         caller.time_left() > Seconds::zero()) {
    // The doorbell checks for Ctrl-C and for deaths only before it sleeps. Under steady traffic it
    // never sleeps, so that is done here too.
    caller.will_block();
    if (!inspected) inspected = Clock::now();
    if (Clock::now() - *inspected > kInspectEvery) {
      caller.check_interrupt();
      inspect();
    }
  }
  return finished;
}

bool Engine::wait(RequestId request, Caller& caller) {
  const ForegroundCall foreground(*this);
  return advance_until(caller, [&] { return !completions_.empty() || !pending(request); });
}

bool Engine::serve(Caller& caller) {
  caller.will_block();
  const auto unneeded = [&] {
    const auto replied = [](const Pair& other) { return other.replies.empty(); };
    return foreground_calls_ != 0 || !completions_.empty() ||
           (sends_.empty() && receives_.empty() && std::ranges::all_of(pairs_, replied));
  };
  while (caller.time_left() > Seconds::zero()) {
    const std::uint32_t calls_ended = calls_ended_;
    if (foreground_calls_ == 0) {
      if (!advance_until(caller, unneeded)) break;
      const std::scoped_lock lock(mutex_);
      if (left_) return false;
      if (!completions_.empty()) break;
    }
    if (quiet_ticks_ < kQuietTicksBeforeParking) {
      std::this_thread::sleep_for(kTick);
    } else {
      parked_ = true;
      host::futex_wait(calls_ended_, calls_ended, std::max(caller.time_left(), Seconds::zero()));
      parked_ = false;
    }
    quiet_ticks_ =
        calls_ended_ == calls_ended ? std::min(quiet_ticks_ + 1, kQuietTicksBeforeParking) : 0;
  }
  return true;
}

void Engine::notice_departures() {
  if (left_) return;
  int gone = 0;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == rank_) continue;
    const bool dead = pair(rank).peer->dead();
    const Presence presence = pair(rank).status->presence;
    if (!dead && presence == Presence::present) continue;
    read_from(rank);  // What it sent before it went is still good.
    Error why(ErrorKind::peer_lost, "rank ", rank, " exited or was killed");
    if (presence == Presence::left) {
      why = Error(ErrorKind::peer_lost, "rank ", rank, " has left the group");
    } else if (presence == Presence::gave_up) {
      why = Error(ErrorKind::peer_timeout, "rank ", rank, " timed out or was interrupted");
    }
    fail_all_with(rank, why);
    // A receive from any rank outlasts a peer's orderly departure, while some peer is left to send.
    if (++gone == size() - 1 || presence != Presence::left) {
      advance();
      fail_all_with(kAnyRank, why);
    }
  }
}

void Engine::fail_all_with(int rank, const Error& why) {
  std::vector<RequestId> requests;
  for (const auto& [request, send] : sends_) {
    if (send.peer == rank) requests.push_back(request);
  }
  for (const auto& [request, receive] : receives_) {
    if (receive.peer != rank) continue;
    requests.push_back(request);
    posted_.erase(receive.posted);
  }
  for (const RequestId request : requests) finish(request, why);
  if (rank == kAnyRank) return;
  pair(rank).replies.clear();
  pair(rank).unannounced.clear();
  pair(rank).cleared.clear();
}

void Engine::withdraw(RequestId request, const Error& why) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  if (!pending(request)) return;
  const auto receive = receives_.find(request);
  const bool unknown_to_peers = receive != receives_.end() && posted_.erase(receive->second.posted);
  finish(request, why);
  if (unknown_to_peers) return;
  leave_locked(Error(why.kind(), "this group takes no more messages; create a new one. Earlier, ",
                     "a send or receive on rank ", rank_, " timed out or was interrupted"));
}

void Engine::leave(const Error& why) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  leave_locked(why);
}

void Engine::leave_locked(const Error& why) {
  if (left_) return;
  left_ = why;
  for (int rank = kAnyRank; rank < size(); ++rank) fail_all_with(rank, why);
  unexpected_.clear();
  const bool gave_up = why.kind() == ErrorKind::peer_timeout;
  pair(rank_).status->presence = gave_up ? Presence::gave_up : Presence::left;
  for (const Pair& other : pairs_) other.status->doorbell.ring();
}

void Engine::finish(RequestId request, std::optional<Error> error) {
  const auto send = sends_.find(request);
  const int peer = send == sends_.end() ? receives_.at(request).peer : send->second.peer;
  completions_.push_back({request, peer, std::move(error)});
  sends_.erase(request);
  receives_.erase(request);
}

bool Engine::pending(RequestId request) const {
  return sends_.contains(request) || receives_.contains(request);
}

std::optional<Engine::Completion> Engine::take_completion() {
  const std::scoped_lock lock(mutex_);
  if (completions_.empty()) return std::nullopt;
  Completion oldest = std::move(completions_.front());
  completions_.pop_front();
  return oldest;
}

}  // namespace symmem::p2p

#include "p2p/engine.hpp"

#include <thread>

#include "host/os.hpp"

namespace symmem::p2p {
namespace {

using Kind = Packet::Kind;

// While messages are being posted, the background thread polls at this interval instead of being
// woken for each. A send or receive that is waited for at once then costs no wake-up.
constexpr std::chrono::milliseconds kTick{1};
constexpr int kQuietTicksBeforeParking = 100;
constexpr Seconds kInspectEvery{50e-3};

}  // namespace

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

Engine::Engine(std::unique_ptr<Fabric> fabric)
    : fabric_(std::move(fabric)), rank_(fabric_->rank), peers_(static_cast<std::size_t>(size())) {}

void Engine::check_postable(int peer) const {
  if (stopped_) throw Error(*stopped_);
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
  state_of(peer).unannounced.push_back(request);
  if (fabric_->presence(peer, /*thorough=*/false) != Presence::present) notice_departures();
  if (state_of(peer).unmatched > fabric_->window / 2) read_from(peer);  // It may have sent credit.
  write_to(peer);
}

bool Engine::send_at_once(int peer, std::int64_t tag, Bytes data) {
  const std::scoped_lock lock(mutex_);
  PeerState& to = state_of(peer);
  if (stopped_ || to.out || !to.unannounced.empty() || !may_go_eagerly(peer, data.size()) ||
      !fabric_->has_room(peer, footprint(data.size())) ||
      fabric_->presence(peer, /*thorough=*/false) != Presence::present) {
    return false;
  }
  const Outgoing whole{{.kind = Kind::eager,
                        .length = static_cast<std::uint32_t>(data.size()),
                        .tag = tag,
                        .nbytes = data.size()},
                       data};
  const host::Tuners::Choice choice = choose_way(peer, data.size());
  const Clock::time_point started = choice ? Clock::now() : Clock::time_point();
  to.unmatched += fabric_->write(peer, whole.rest(), Outgoing::eager_way(choice.way));
  if (choice) choice.record_since(started);
  return true;
}

host::Tuners::Choice Engine::choose_way(int rank, std::size_t nbytes) {
  if (rank == rank_ || nbytes < host::Tuners::kFromBytes) return {};
  const std::optional<host::Distance> distance = fabric_->distance_to(rank);
  if (!distance) return {};
  return tuners_.choose(rank, nbytes,
                        {.to_peer = host::Stores::streaming, .short_chunks = true, .pulled = true},
                        *distance);
}

bool Engine::may_go_eagerly(int rank, std::size_t nbytes) {
  return nbytes <= fabric_->window / 4 &&
         state_of(rank).unmatched + footprint(nbytes) <= fabric_->window;
}

void Engine::receive(RequestId request, int peer, std::int64_t tag, std::span<std::byte> room) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  check_postable(peer == kAnyRank ? rank_ : peer);
  Receive& receive = receives_.emplace(request, Receive{peer, tag, room}).first->second;
  if (const std::optional<Unexpected> unexpected = unexpected_.pop(tag, peer)) {
    deliver(request, *unexpected);
  } else {
    receive.posted = posted_.push(tag, peer, request);
  }
  advance();
}

/// Pairs a receive with a message and cuts its room to size, or fails it if it is too short.
bool Engine::match(RequestId request, int rank, const Packet& packet, bool adopted) {
  Receive& receive = receives_.at(request);
  PeerState& sender = state_of(rank);
  receive.peer = rank;
  const std::size_t room = receive.room.size();
  const bool fits = packet.nbytes <= room;
  if (fits && packet.source.address != 0) {
    sender.pulls.push_back({packet, request});
  } else if (packet.kind == Kind::ready_to_send) {
    sender.replies.push_back({.kind = fits ? Kind::clear_to_send : Kind::reject,
                              .nbytes = room,
                              .send = packet.send,
                              .receive = request});
  } else if (!adopted) {
    sender.owed += footprint(packet.length);
    if (sender.owed >= fabric_->window / 4)
      sender.replies.push_back({.kind = Kind::credit, .nbytes = std::exchange(sender.owed, 0)});
  }
  if (fits) {
    receive.room = receive.room.first(packet.nbytes);
    if (packet.kind == Kind::ready_to_send && !stopped_ && !sender.departure &&
        fabric_->carries_data(rank))
      fabric_->receive_data(rank, receive.room, request);
  } else {
    finish(request, too_long(rank, rank_, packet, room));
  }
  return fits;
}

void Engine::deliver(RequestId request, const Unexpected& message) {
  if (!match(request, message.peer, message.packet, message.adopted) ||
      message.packet.kind != Kind::eager)
    return;
  std::ranges::copy(message.payload, receives_.at(request).room.data());
  finish(request);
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
  while (fabric_->wait(caller, std::cref(progressed), std::cref(inspect)) && !finished &&
         caller.time_left() > Seconds::zero()) {
    // The fabric checks for Ctrl-C and for deaths only before it sleeps. Under steady traffic it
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
    const auto replied = [](const PeerState& other) { return !other.out && other.replies.empty(); };
    return foreground_calls_ != 0 || !completions_.empty() ||
           (sends_.empty() && receives_.empty() && std::ranges::all_of(peers_, replied));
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
    if (fabric_->presence(rank, /*thorough=*/true) == Presence::present) continue;
    while (read_from(rank)) {  // What it sent before it went is still good.
    }
    // Reading may have started a message's data, which has to end first.
    const Presence now = fabric_->presence(rank, /*thorough=*/true);
    if (now == Presence::present) continue;
    finish_carried();
    const Presence presence = state_of(rank).departure.value_or(now);
    state_of(rank).departure = presence;
    const Error why = absence_of(rank, presence);
    if (stopped_) continue;  // `leave` gives the reason.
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
  state_of(rank).in = {};
  state_of(rank).out.reset();
  state_of(rank).replies.clear();
  state_of(rank).unannounced.clear();
  state_of(rank).cleared.clear();
  state_of(rank).pulls.clear();
}

void Engine::withdraw(RequestId request, const Error& why) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  if (!pending(request)) return;
  const auto receive = receives_.find(request);
  const bool unknown_to_peers = receive != receives_.end() && posted_.erase(receive->second.posted);
  finish(request, why);
  if (unknown_to_peers) return;
  const Error cause(why.kind(), "this group takes no more messages; create a new one. Earlier, ",
                    "a send or receive on rank ", rank_, " timed out or was interrupted");
  send_farewell(cause);
  fail_everything(cause);
}

void Engine::withdraw_unmatched_receives(const Error& why) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  std::vector<RequestId> unmatched;
  for (auto& [request, receive] : receives_) {
    if (posted_.erase(receive.posted)) unmatched.push_back(request);
  }
  for (const RequestId request : unmatched) finish(request, why);
}

std::vector<int> Engine::ranks_that_are(Presence presence) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  notice_departures();
  std::vector<int> ranks;
  if (left_ && presence == Presence::present) return ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (state_of(rank).departure.value_or(Presence::present) == presence) ranks.push_back(rank);
  }
  return ranks;
}

void Engine::leave(const Error& why) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  send_farewell(why);
  fail_everything(why);
}

void Engine::leave_silently(const Error& why) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  fail_everything(why);
}

void Engine::say_farewell() {
  const std::scoped_lock lock(mutex_);
  if (stopped_) send_farewell(*stopped_);
}

void Engine::stop_sending(const Error& why) {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  send_farewell(why);
}

bool Engine::await_last_messages(Caller& caller) {
  const ForegroundCall foreground(*this);
  return advance_until(caller, [&] {
    if (left_) return true;
    notice_departures();
    for (int rank = 0; rank < size(); ++rank) {
      if (rank != rank_ && !state_of(rank).departure) return false;
    }
    return true;
  });
}

std::vector<Engine::Unexpected> Engine::take_unreceived() {
  const ForegroundCall foreground(*this);
  const std::scoped_lock lock(mutex_);
  while (advance()) {
  }
  // A message that was only announced is not lost in silence: its send fails.
  std::vector<Unexpected> unreceived = unexpected_.pop_all();
  std::erase_if(unreceived, [](const Unexpected& each) { return each.packet.kind != Kind::eager; });
  return unreceived;
}

void Engine::adopt(std::vector<Unexpected> unreceived) {
  const std::scoped_lock lock(mutex_);
  for (Unexpected& message : unreceived) {
    message.adopted = true;
    const std::int64_t tag = message.packet.tag;
    const int peer = message.peer;
    unexpected_.push(tag, peer, std::move(message));
  }
}

void Engine::fail_everything(const Error& why) {
  if (std::exchange(left_, true)) return;
  if (!stopped_) stopped_ = why;
  pull_token_ = 0;
  fabric_->stop_carrying();
  for (int rank = kAnyRank; rank < size(); ++rank) fail_all_with(rank, why);
  unexpected_.clear();
}

void Engine::send_farewell(const Error& why) {
  if (!stopped_) stopped_ = why;
  if (std::exchange(said_farewell_, true)) return;
  fabric_->leave(stopped_->kind() == ErrorKind::peer_timeout ? Presence::gave_up : Presence::left);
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

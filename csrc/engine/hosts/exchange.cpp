#include "engine/hosts/exchange.hpp"

#include <array>
#include <thread>

#include "host/exchange.hpp"

namespace symmem::engine {
namespace {

using capi::Outcome;
using p2p::Presence;

/// Only a late rank's own host knows its name. So the other leaders wait this much longer, and
/// their hosts longer again, to hear it.
constexpr Seconds kGrace{0.25};

/// A rank that has done its part may exit abruptly. So a death fails a transfer between two other
/// ranks only if that is still not done after this long.
constexpr Seconds kBystanderMatters{1};

constexpr std::size_t kLongestFarewell = 512;

Error lost(std::span<const int> ranks) {
  return Error(ErrorKind::peer_lost, ranks_text(ranks), " exited or was killed");
}

Error late(std::span<const int> ranks, const Caller& caller) {
  return Error(ErrorKind::peer_timeout, ranks_text(ranks), ", or a rank that ",
               ranks.size() == 1 ? "it waits" : "they wait", " for, did not join within ",
               caller.timeout().count(), " s");
}

}  // namespace

/// For a round's first step. No rank can complete the round before that step is over, so one that
/// has gone by then has made it fail. Running out of time, rather than throwing, lets a step that
/// has just completed stand.
class NetworkExchange::LossWatch final : public DelegatingCaller {
 public:
  LossWatch(Caller& caller, NetworkExchange& exchange)
      : DelegatingCaller(caller, caller.time_left()), exchange_(exchange) {}

  void check_interrupt() override {
    DelegatingCaller::check_interrupt();
    if (exchange_.any_ended()) allow(Seconds::zero());
  }

 private:
  NetworkExchange& exchange_;
};

struct NetworkExchange::Posted {
  Transfer transfer;
  bool sending;
  std::uint64_t number;  ///< How many in its direction came before it.
};

NetworkExchange::NetworkExchange(std::vector<int> leaders, std::shared_ptr<Exchange> here,
                                 std::shared_ptr<Network> network)
    : network_(std::move(network)),
      rank_(network_->rank()),
      leaders_(std::move(leaders)),
      here_(std::move(here)),
      longest_frame_(std::max<std::size_t>(4096, (std::size_t{1} << 20U) / hosts())),
      blocks_(hosts()),
      counts_(static_cast<std::size_t>(network_->size())) {
  if (auto* shared = dynamic_cast<host::SharedMemoryExchange*>(here_.get()))
    shared->number_ranks_from(leader(host_of(rank_)));
  const auto mailbox = [this](int peer, Tag tag, std::size_t depth, std::size_t capacity) {
    return peer == rank_ ? nullptr : &network_->add_mailbox(peer, tag, depth, capacity);
  };
  for (int peer = 0; peer < network_->size(); ++peer)
    farewells_.push_back(mailbox(peer, Tag::farewell, 1, sizeof(Counts) + 1 + kLongestFarewell));
  if (rank_ != leader(host_of(rank_))) return;
  // No leader gets two rounds ahead of another, so a frame always finds its receive.
  for (const int peer : leaders_)
    rounds_.push_back(mailbox(peer, Tag::round, 2, sizeof(std::uint64_t) + longest_frame_));
}

std::size_t NetworkExchange::host_of(int rank) const noexcept {
  return static_cast<std::size_t>(std::ranges::upper_bound(leaders_, rank) - leaders_.begin()) - 1;
}

template <class Step>
auto NetworkExchange::or_leave(Caller& caller, const Step& step) {
  try {
    return step();
  } catch (const Error& own) {
    // Shared memory tells of a neighbour's failure sooner than its farewell, which has the cause.
    std::optional<Error> cause = diagnose();
    for (Caller grace(kGrace);
         !cause && std::min(grace.time_left(), caller.time_left()).count() > 0; cause = diagnose())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const Error why = cause.value_or(own);
    leave(why);
    here_->abandon(why.kind());
    throw Error(why);
  }
}

Records NetworkExchange::all_gather(Parts record, Caller& caller) {
  return or_leave(caller, [&] {
    LossWatch watch(caller, *this);
    const Records ours = here_->all_gather(record, watch);
    std::vector<Bytes> all;
    if (!rounds_.empty()) {
      swap_with_leaders(ours, caller);
      all.assign(blocks_.begin(), blocks_.end());
    }
    DelegatingCaller patient(caller, caller.time_left() + (2 * kGrace));
    records_.clear();
    for (Bytes rest = here_->all_gather(all, patient).front(); !rest.empty();) {
      const auto length = take<std::uint64_t>(rest);
      records_.push_back(rest.first(length));
      rest = rest.subspan(length);
    }
    // Posting the receives again takes a while, so the host has had the records first.
    for (Mailbox* mailbox : rounds_) {
      if (mailbox) mailbox->pop();
    }
    return Records(records_);
  });
}

// A frame has the length of its host's block, and then the block, unless that is too long.
void NetworkExchange::swap_with_leaders(Records ours, Caller& caller) {
  if (any_ended()) throw Error(ErrorKind::peer_lost, "a peer has left the group");
  const std::size_t here = host_of(rank_);
  std::vector<std::byte>& own = blocks_[here];
  own.clear();
  for (const Bytes record : ours) {
    append(own, bytes_of(std::uint64_t{record.size()}));
    append(own, record);
  }
  const bool fits = own.size() <= longest_frame_;
  const Frame frame =
      frame_of(std::array{bytes_of(std::uint64_t{own.size()}), fits ? Bytes(own) : Bytes()});
  caller.will_block();
  std::vector<Transfer> frames;
  for (std::size_t step = 1; step < hosts(); ++step)
    frames.push_back(network_->send(leader((here + step) % hosts()), Tag::round, frame));
  try {
    await_frames(frames, caller);
  } catch (...) {
    for (Transfer& each : frames) network_->detach(std::move(each));
    throw;
  }

  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (std::size_t other = 0; other < hosts(); ++other) {
    if (other == here) continue;
    Bytes payload = rounds_[other]->peek().value_or(Bytes());
    const auto length = take<std::uint64_t>(payload);
    blocks_[other].assign(payload.begin(), payload.end());
    blocks_[other].resize(length);
    if (payload.size() != length) receives.push_back({leader(other), blocks_[other]});
    if (!fits) sends.push_back({leader(other), own});
  }
  if (!sends.empty() || !receives.empty()) transfer(sends, receives, caller);
}

/// Waits for the other leaders' frames, and for the `sends` of this one's.
void NetworkExchange::await_frames(std::span<Transfer> sends, Caller& caller) {
  DelegatingCaller patient(caller, caller.time_left() + kGrace);
  std::optional<Clock::time_point> death_seen;
  const auto await_one = [&](Transfer& transfer, const Mailbox* mailbox) {
    while (network_->nap(transfer) != Outcome::done) {
      // A leader that has done its part may have left since, but its frame came first.
      const bool ended = has_ended(transfer.peer);
      if (mailbox && mailbox->glimpse()) return;
      if (ended && (mailbox || transfer.has_missed_its_end())) throw lost({&transfer.peer, 1});
      check_others(caller, death_seen);
      if (patient.time_left() > Seconds::zero()) continue;
      std::vector<int> missing;
      for (std::size_t host = 0; host < hosts(); ++host) {
        if (leader(host) == transfer.peer || (rounds_[host] && !rounds_[host]->glimpse()))
          missing.push_back(leader(host));
      }
      throw late(missing, caller);
    }
  };
  for (Mailbox* mailbox : rounds_) {
    if (mailbox) await_one(mailbox->receive(), mailbox);
  }
  for (Transfer& send : sends) await_one(send, nullptr);
}

Records NetworkExchange::gather_here(Bytes record, int speaker, Caller& caller) {
  check_interrupt_now_and_then(caller);
  DelegatingCaller patient(caller, caller.time_left() + (rank_ == speaker ? 0 : 2) * kGrace);
  return or_leave(caller, [&] { return here_->all_gather(std::array{record}, patient); });
}

void NetworkExchange::transfer(std::span<const Send> sends, std::span<const Receive> receives,
                               Caller& caller, const std::function<void()>& meanwhile) {
  check_interrupt_now_and_then(caller);
  std::vector<Posted> posted;
  posted.reserve(sends.size() + receives.size());
  try {
    or_leave(caller, [&] {
      {
        const std::scoped_lock lock(mutex_);
        if (left_) throw Error(*left_);
        // The receives go first, so that the peers' leave to send is not queued behind our data.
        for (const auto& [peer, room] : receives) {
          posted.push_back({network_->receive(peer, Tag::collective_data, room), false,
                            counts_[static_cast<std::size_t>(peer)].receives++});
        }
        for (const auto& [peer, data] : sends) {
          posted.push_back({network_->send(peer, Tag::collective_data, data), true,
                            counts_[static_cast<std::size_t>(peer)].sends++});
        }
      }
      if (meanwhile) meanwhile();
      DelegatingCaller patient(caller, caller.time_left() + kGrace);
      std::optional<Clock::time_point> death_seen;
      for (Posted& each : posted) await(each, patient, death_seen);
    });
  } catch (...) {
    abandon(ErrorKind::peer_timeout);  // After anything but Ctrl-C, this rank has left already.
    settle(posted);
    throw;
  }
}

void NetworkExchange::await(Posted& posted, Caller& caller,
                            std::optional<Clock::time_point>& death_seen) {
  const std::span peer(&posted.transfer.peer, 1);
  while (network_->nap(posted.transfer) != Outcome::done) {
    if (posted.transfer.outcome == Outcome::failed || is_unmatched(posted)) throw lost(peer);
    check_others(caller, death_seen);
    if (caller.time_left() <= Seconds::zero()) throw late(peer, caller);
  }
}

/// After a failure, lets the transfers end that the peers have matched, so that the connections can
/// go on carrying messages. If one takes too long, they are cut instead.
void NetworkExchange::settle(std::span<Posted> posted) noexcept {
  Caller grace(2 * kGrace);
  for (Posted& each : posted) {
    const auto may_move = [&] {
      return each.transfer.outcome == Outcome::pending && !is_unmatched(each) &&
             network_->presence(each.transfer.peer) == Presence::present;
    };
    while (may_move()) {
      if (grace.time_left() <= Seconds::zero()) return network_->cut();
      network_->nap(each.transfer);
    }
  }
}

/// Throws if a wait for one rank is in vain because of another, or of this one.
void NetworkExchange::check_others(Caller& caller, std::optional<Clock::time_point>& death_seen) {
  caller.check_interrupt();
  if (const std::scoped_lock lock(mutex_); left_) throw Error(*left_);
  for (int peer = 0; peer < network_->size(); ++peer) {
    if (!has_ended(peer)) continue;
    if (const std::optional<Farewell> farewell = farewell_of(peer)) {
      if (farewell->why.kind() != ErrorKind::usage) throw Error(farewell->why);
      continue;
    }
    if (!death_seen) death_seen = Clock::now();
    if (Clock::now() - *death_seen > kBystanderMatters) throw lost({&peer, 1});
  }
}

/// A long collective must yield to Ctrl-C, even if none of its steps has to sleep.
void NetworkExchange::check_interrupt_now_and_then(Caller& caller) {
  caller.will_block();
  if (Clock::now() - interrupt_checked_ < Seconds(50e-3)) return;
  interrupt_checked_ = Clock::now();
  caller.check_interrupt();
}

std::optional<NetworkExchange::Farewell> NetworkExchange::farewell_of(int peer) {
  Mailbox* mailbox = farewells_[static_cast<std::size_t>(peer)];
  std::optional<Bytes> payload = mailbox ? mailbox->peek() : std::nullopt;
  if (!payload) return std::nullopt;
  const auto counts = take<Counts>(*payload);
  const auto kind = take<ErrorKind>(*payload);
  return Farewell{counts, Error(kind, text_of(*payload))};
}

bool NetworkExchange::has_ended(int peer) {
  return peer != rank_ && (network_->presence(peer) != Presence::present ||
                           farewells_[static_cast<std::size_t>(peer)]->glimpse());
}

bool NetworkExchange::any_ended() {
  for (int peer = 0; peer < network_->size(); ++peer) {
    if (has_ended(peer)) return true;
  }
  return false;
}

/// Whether the peer has left without posting the transfer's counterpart.
bool NetworkExchange::is_unmatched(const Posted& posted) {
  const std::optional<Farewell> farewell = farewell_of(posted.transfer.peer);
  return farewell &&
         posted.number >= (posted.sending ? farewell->counts.receives : farewell->counts.sends);
}

/// After a failure: its likeliest cause, if this rank or the peers that have ended tell of one.
std::optional<Error> NetworkExchange::diagnose() {
  if (const std::scoped_lock lock(mutex_); left_) return left_;
  std::vector<int> dead;
  std::optional<Error> departure;
  for (int peer = 0; peer < network_->size(); ++peer) {
    if (!has_ended(peer)) continue;
    if (const std::optional<Farewell> farewell = farewell_of(peer)) {
      if (farewell->why.kind() != ErrorKind::usage) return farewell->why;
      if (!departure) departure.emplace(ErrorKind::peer_lost, farewell->why.what());
    } else if (network_->presence(peer) == Presence::dead) {
      dead.push_back(peer);
    } else if (!departure) {
      departure = p2p::absence_of(peer, Presence::cut_off);
    }
  }
  return dead.empty() ? departure : lost(dead);
}

void NetworkExchange::leave(const Error& why) noexcept {
  const std::scoped_lock lock(mutex_);
  if (left_) return;
  left_ = why;
  const ErrorKind kind = why.kind();
  const Bytes text = bytes_of_text(std::string_view(why.what()).substr(0, kLongestFarewell));
  for (int peer = 0; const Counts& counts : counts_) {
    if (peer != rank_) {
      const Frame frame = frame_of(std::array{bytes_of(counts), bytes_of(kind), text});
      network_->detach(network_->send(peer, Tag::farewell, frame));
    }
    ++peer;
  }
}

void NetworkExchange::abandon(ErrorKind why) noexcept {
  const char* what = " timed out or was interrupted";
  if (why == ErrorKind::usage) what = " has left the group";
  if (why == ErrorKind::peer_lost) what = " has lost a peer";
  leave(Error(why, "rank ", rank_, what));
  here_->abandon(why);
}

}  // namespace symmem::engine

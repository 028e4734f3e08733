#include "signals/host_signals.hpp"

#include "signals/protocol.hpp"

namespace symmem::signals {

HostSignals::HostSignals(const Lease& lease, const Rendezvous& rendezvous, std::int64_t channel,
                         Caller& caller)
    : lease_(lease),
      rendezvous_(rendezvous),
      mapping_(static_cast<const host::HostMapping&>(*rendezvous.mapping)),
      group_(lease.heap().claim_channel(lease, rendezvous, channel)),
      rank_(static_cast<std::size_t>(group_->rank())),
      channel_(static_cast<std::size_t>(channel)),
      caller_(caller) {}

void HostSignals::put(std::size_t receiver) { send("put_signal", receiver); }

void HostSignals::wait(std::size_t sender) { receive("wait_signal", sender); }

const std::uint32_t* HostSignals::await_put(std::size_t receiver) {
  std::uint32_t* const signal = word(receiver, rank_);
  retry_until("put_signal", receiver, [signal] { return protocol::load(signal) == 0; });
  return signal;
}

const std::uint32_t* HostSignals::await_wait(std::size_t sender) {
  std::uint32_t* const signal = word(rank_, sender);
  retry_until("wait_signal", sender, [signal] { return protocol::load(signal) == 1; });
  return signal;
}

void HostSignals::barrier() {
  group_->check_not_poisoned();
  in_barrier_ = true;
  const std::size_t ranks = mapping_.pads.size();
  std::size_t sent = 0;
  // On failure, take back the signals that peers have not consumed. Otherwise a late peer would
  // pass a barrier that failed here.
  const auto retract = [&] {
    if (rendezvous_.retired) return;  // The pads may be serving the next group by now.
    for (std::size_t peer = 0; peer < sent; ++peer) {
      if (peer != rank_) protocol::try_take(word(peer, rank_));
    }
  };
  try {
    for (; sent < ranks; ++sent) {
      if (sent != rank_) send("barrier", sent);
    }
    for (std::size_t peer = 0; peer < ranks; ++peer) {
      if (peer != rank_) receive("barrier", peer);
    }
  } catch (const Error& error) {
    retract();
    if (error.kind() != ErrorKind::stale_handle) group_->poison(error);
    throw;
  } catch (...) {
    retract();
    group_->poison(Error(ErrorKind::peer_timeout, "a barrier was interrupted"));
    throw;
  }
}

std::uint32_t* HostSignals::word(std::size_t receiver, std::size_t sender) const noexcept {
  return protocol::word(mapping_.pads[receiver], mapping_.pads.size(), channel_, sender);
}

void HostSignals::send(const char* call, std::size_t receiver) {
  retry_until(call, receiver,
              [signal = word(receiver, rank_)] { return protocol::try_put(signal); });
}

void HostSignals::receive(const char* call, std::size_t sender) {
  retry_until(call, sender, [signal = word(rank_, sender)] { return protocol::try_take(signal); });
}

/// Repeats `attempt` until it succeeds, or until `peer` can no longer make it succeed.
template <class Attempt>
void HostSignals::retry_until(const char* call, std::size_t peer, const Attempt& attempt) {
  const auto failure = [&](ErrorKind kind, std::size_t culprit, const auto&... what) {
    return Error(kind, call, "(channel ", channel_, ")", caller_.at(), " failed on rank ", rank_,
                 ": rank ", culprit, what...);
  };
  bool done = false;
  const auto ready = [&] {
    if (!done) rendezvous_.check_reaches(peer);
    return done = done || attempt();
  };
  // Read whether the rank has died or released before polling for its answer. In the other order, a
  // rank that answers and then exits between the two reads would be reported as lost.
  const auto check_alive = [&](std::size_t rank, const auto& answered) {
    const bool released = mapping_.released_by(rank);
    const bool dead = mapping_.peer(rank) && mapping_.peer(rank)->dead();
    if (answered()) return;
    if (dead) throw failure(ErrorKind::peer_lost, rank, " exited or was killed");
    if (released) {
      throw failure(ErrorKind::stale_handle, rank,
                    " has released its counterpart of the tensor allocated at ",
                    lease_->origin.site, ", so it will not answer");
    }
  };
  const auto inspect = [&] {
    if (in_barrier_ && !ready()) {
      group_->poll_peers();
      group_->check_not_poisoned();
      // Check the ranks that we have yet to wait for too. One of them may be dead, and be the
      // reason why `peer` has given up.
      for (std::size_t other = peer + 1; other < mapping_.pads.size(); ++other) {
        check_alive(other, [&] { return std::atomic_ref(*word(rank_, other)).load() != 0; });
      }
    }
    check_alive(peer, ready);
  };
  if (!mapping_.doorbell(rank_).wait(caller_, ready, inspect)) {
    throw failure(ErrorKind::peer_timeout, peer, " did not answer within ",
                  caller_.timeout().count(), " s");
  }
  mapping_.doorbell(peer).ring();
}

}  // namespace symmem::signals

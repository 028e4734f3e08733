#include "net/exchange.hpp"

#include <array>

#include "host/exchange.hpp"

namespace symmem::net {
namespace {

/// Only a late rank's own host knows its name. So the other leaders wait this much longer, and
/// their hosts longer again, to hear it.
constexpr Seconds kGrace{0.25};

/// For a round's first step. No rank can complete the round before that step is over, so one that
/// has gone by then has made it fail. Running out of time, rather than throwing, lets a step that
/// has just completed stand.
class Watchful final : public Deputy {
 public:
  Watchful(Caller& caller, const Mesh& mesh) : Deputy(caller, caller.time_left()), mesh_(mesh) {}

  void check_interrupt() override {
    Deputy::check_interrupt();
    if (mesh_.any_ended()) allow(Seconds::zero());
  }

 private:
  const Mesh& mesh_;
};

}  // namespace

NetworkExchange::NetworkExchange(std::vector<int> leaders, std::shared_ptr<Exchange> here,
                                 Sockets sockets)
    : rank_(own_rank(sockets)),
      leaders_(std::move(leaders)),
      here_(std::move(here)),
      mesh_(std::move(sockets)),
      blocks_(hosts()) {
  if (auto* shared = dynamic_cast<host::SharedMemoryExchange*>(here_.get()))
    shared->number_ranks_from(leader(host_of(rank_)));
}

std::size_t NetworkExchange::host_of(int rank) const noexcept {
  return static_cast<std::size_t>(std::ranges::upper_bound(leaders_, rank) - leaders_.begin()) - 1;
}

template <class Step>
auto NetworkExchange::or_leave(const Step& step) {
  try {
    return step();
  } catch (const Error& own) {
    const Error cause = mesh_.diagnose().value_or(own);
    mesh_.leave(cause);
    here_->abandon(cause.kind());
    throw Error(cause);
  }
}

Records NetworkExchange::all_gather(Parts record, Caller& caller) {
  return or_leave([&] {
    Watchful watchful(caller, mesh_);
    const Records ours = here_->all_gather(record, watchful);
    std::vector<Bytes> all;
    if (rank_ == leader(host_of(rank_))) {
      swap_with_leaders(ours, caller);
      all.assign(blocks_.begin(), blocks_.end());
    }
    Deputy patient(caller, caller.time_left() + (2 * kGrace));
    records_.clear();
    for (Bytes rest = here_->all_gather(all, patient).front(); !rest.empty();) {
      const auto length = take<std::uint64_t>(rest);
      records_.push_back(rest.first(length));
      rest = rest.subspan(length);
    }
    return Records(records_);
  });
}

void NetworkExchange::swap_with_leaders(Records ours, Caller& caller) {
  if (mesh_.any_ended()) throw Error(ErrorKind::peer_lost, "a peer has left the group");
  const std::size_t here = host_of(rank_);
  blocks_[here].clear();
  for (const Bytes record : ours) {
    append(blocks_[here], bytes_of(std::uint64_t{record.size()}));
    append(blocks_[here], record);
  }
  std::vector<Mesh::Send> sends;
  std::vector<Mesh::Receive> receives;
  for (std::size_t step = 1; step < hosts(); ++step) {
    const std::size_t other = (here + step) % hosts();
    sends.push_back({leader(other), blocks_[here]});
    receives.push_back({.peer = leader(other), .resized = &blocks_[other]});
  }
  Deputy patient(caller, caller.time_left() + kGrace);
  mesh_.transfer(sends, receives, patient);
}

Records NetworkExchange::gather_here(Bytes record, int speaker, Caller& caller) {
  Deputy patient(caller, caller.time_left() + (rank_ == speaker ? 0 : 2) * kGrace);
  return or_leave([&] { return here_->all_gather(std::array{record}, patient); });
}

void NetworkExchange::transfer(std::span<const Mesh::Send> sends,
                               std::span<const Mesh::Receive> receives, Caller& caller) {
  Deputy patient(caller, caller.time_left() + kGrace);
  or_leave([&] { mesh_.transfer(sends, receives, patient); });
}

void NetworkExchange::abandon(ErrorKind why) noexcept {
  const char* what = " timed out or was interrupted";
  if (why == ErrorKind::usage) what = " has left the group";
  if (why == ErrorKind::peer_lost) what = " has lost a peer";
  mesh_.leave(Error(why, "rank ", rank_, what));
  here_->abandon(why);
}

}  // namespace symmem::net

#include "engine/hosts/network.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include "engine/threads.hpp"

namespace symmem::engine {
namespace {

using capi::Outcome;
using p2p::Presence;

constexpr Seconds kMonitorsTick{10e-3};
constexpr std::size_t kTicksBetweenProbes = 8;

ino_t inode_of(int fd) noexcept {
  struct stat status{};
  return ::fstat(fd, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

Network::Network(const capi::GlooTable& table, capi::Gloo* gloo, int rank, int size)
    : table_(table),
      gloo_(gloo),
      rank_(rank),
      presences_(static_cast<std::size_t>(size)),
      closings_(presences_.size()) {}

std::shared_ptr<Network> Network::open(const capi::GlooTable& table, capi::Gloo* gloo, int rank,
                                       int size) {
  // The monitor shares the object. So a forked child, which has no monitor, never destroys it.
  const std::shared_ptr<Network> network(new Network(table, gloo, rank, size));
  std::string problem;
  if (!table.connect(gloo)) {
    problem = cat("cannot connect to the other hosts: ", table.last_error());
  } else if (!start_thread([network] { network->monitor(); })) {
    problem = "cannot start the thread that watches the other hosts (see ulimit -u and -v)";
  } else {
    return {network.get(), [network](Network* /*same*/) { network->close(); }};
  }
  table.destroy(gloo);
  throw Error(ErrorKind::backend_unavailable, problem);
}

std::optional<int> Network::await_connections(Seconds limit) {
  std::unique_lock lock(mutex_);
  const bool all = changed_.wait_for(lock, limit, [this] { return connecting_to_ == size(); });
  if (problem_) throw Error(*problem_);
  return all ? std::nullopt : std::optional(connecting_to_);
}

void Network::close_in_children(std::span<const int> sockets) {
  // Gloo closes a socket whose peer has gone, and its number may then be given to another file.
  std::vector<std::pair<int, ino_t>> known;
  for (const int fd : sockets) known.emplace_back(fd, inode_of(fd));
  fork_hooks_.emplace(
      ForkHooks::Stage::endpoint, [] {},
      [known = std::move(known)](bool in_child) {
        for (const auto& [fd, inode] : known) {
          if (in_child && inode != 0 && inode_of(fd) == inode) ::close(fd);
        }
      });
}

Transfer Network::posted(capi::GlooWork* work, int peer) noexcept {
  if (!work) mark_broken(peer);
  return {.peer = peer,
          .outcome = work ? Outcome::pending : Outcome::failed,
          .work = {work, table_.drop}};
}

Transfer Network::send(int peer, Tag tag, Bytes data) noexcept {
  return posted(table_.send(gloo_, data.data(), data.size(), peer, static_cast<int>(tag)), peer);
}

Transfer Network::receive(int peer, Tag tag, std::span<std::byte> room) noexcept {
  return posted(table_.receive(gloo_, room.data(), room.size(), peer, static_cast<int>(tag)), peer);
}

Transfer Network::send(int peer, Tag tag, const Frame& frame) noexcept {
  Transfer transfer = send(peer, tag, Bytes(*frame));
  transfer.frame = frame;
  return transfer;
}

void Network::detach(Transfer send) {
  const std::scoped_lock lock(mutex_);
  detached_.push_back(std::move(send));
}

Mailbox& Network::add_mailbox(int peer, Tag tag, std::size_t depth, std::size_t capacity) {
  Mailbox mailbox(*this, peer, tag, depth, capacity);
  const std::scoped_lock lock(mutex_);
  return mailboxes_.emplace_back(std::move(mailbox));
}

Outcome Network::nap(Transfer& transfer) noexcept {
  if (transfer.outcome != Outcome::pending) return transfer.outcome;
  const bool was_broken = presence(transfer.peer) != Presence::present;
  std::unique_lock lock(mutex_);
  const auto entry = napping_.emplace(transfer.work.get(), false).first;
  lock.unlock();
  transfer.outcome = table_.wait(transfer.work.get());
  lock.lock();
  napping_.erase(entry);
  lock.unlock();
  if (transfer.outcome == Outcome::failed) mark_broken(transfer.peer);
  if (transfer.outcome == Outcome::pending && was_broken && transfer.has_missed_its_end())
    transfer.outcome = Outcome::failed;
  return transfer.outcome;
}

void Network::mark_broken(int peer) noexcept {
  if (presence(peer) != Presence::present) return;
  const std::scoped_lock lock(mutex_);
  const Mailbox* closing = closings_[static_cast<std::size_t>(peer)];
  const std::optional<Bytes> said = closing ? closing->glimpse() : std::nullopt;
  const bool cut = cut_ || (said && said->front() != std::byte{0});
  Presence before = Presence::present;
  presences_[static_cast<std::size_t>(peer)].compare_exchange_strong(
      before, cut ? Presence::cut_off : Presence::dead);
}

void Network::on_tick(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  on_tick_ = std::move(work);
}

void Network::cut() noexcept {
  hurry();
  cut_ = true;
}

Seconds Network::patience_left() noexcept {
  const std::scoped_lock lock(mutex_);
  if (!closing_since_) closing_since_ = Clock::now();
  return Seconds(hurried_ ? 0.25 : 2) - (Clock::now() - *closing_since_);
}

void Network::close() noexcept {
  if (fork_guard_.inherited()) return;
  std::unique_lock lock(mutex_);
  // Gloo aborts the process if a peer connects while it is being disconnected. So the connections
  // that are under way get time to be made, and only then is the monitor's wait for them ended.
  if (!changed_.wait_for(lock, Seconds(1), [this] { return connecting_to_ == size(); })) {
    lock.unlock();
    table_.disconnect(gloo_);
    lock.lock();
  }
  unused_ = true;
  changed_.notify_all();
  changed_.wait(lock, [this] { return closed_; });
  lock.unlock();
  fork_hooks_.reset();
}

void Network::monitor() {
  connect();
  const auto unused = [this] {
    const std::scoped_lock lock(mutex_);
    return unused_;
  };
  while (!unused() && !cut_) tick(kMonitorsTick);
  disconnect();
  while (!unused()) tick(kMonitorsTick);

  std::unique_lock lock(mutex_);
  on_tick_ = nullptr;
  watches_.clear();
  detached_.clear();
  mailboxes_.clear();
  table_.destroy(gloo_);
  closed_ = true;
  changed_.notify_all();
}

void Network::connect() {
  static std::byte nowhere;
  for (int peer = 0; peer < size(); ++peer) {
    std::optional<Error> problem;
    const Mailbox* closing = nullptr;
    if (peer != rank_) {
      Transfer probe = receive(peer, Tag::probe, {&nowhere, 1});
      if (!probe.work) {
        problem.emplace(ErrorKind::backend_unavailable, "cannot connect to rank ", peer, ": ",
                        table_.last_error());
      }
      watches_.push_back({peer, std::move(probe), &add_mailbox(peer, Tag::closing, 1, 1),
                          &add_mailbox(peer, Tag::acknowledged, 1, 0)});
      closing = watches_.back().closing;
    }
    const std::scoped_lock lock(mutex_);
    if (!problem_) problem_ = std::move(problem);
    closings_[static_cast<std::size_t>(peer)] = closing;
    connecting_to_ = peer + 1;
    changed_.notify_all();
  }
}

void Network::tick(Seconds pause) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, pause);
  for (auto& [work, is_long] : napping_) {
    if (std::exchange(is_long, true)) table_.interrupt(work);
  }
  const std::function<void()> work = on_tick_;
  lock.unlock();
  if (++ticks_ % kTicksBetweenProbes == 0) probe();
  for (Watch& watch : watches_) {
    if (watch.closing->glimpse() && !std::exchange(watch.answered, true))
      detach(send(watch.peer, Tag::acknowledged, frame_of({})));
  }
  if (work) work();
}

void Network::probe() {
  for (const Watch& watch : watches_) {
    if (presence(watch.peer) != Presence::present) continue;
    table_.interrupt(watch.probe.work.get());
    if (table_.wait(watch.probe.work.get()) == Outcome::failed) mark_broken(watch.peer);
  }
}

// A send is done once the kernel has its data, which the kernel drops if the peer writes to a
// connection that has been closed. So each peer first acknowledges a last frame.
void Network::disconnect() {
  const bool is_cut = cut_;
  const Frame closing = frame_of(std::array{bytes_of(is_cut)});
  for (const Watch& watch : watches_) detach(send(watch.peer, Tag::closing, closing));
  const auto is_settled = [this](const Watch& watch) {
    return watch.acknowledged->glimpse() || presence(watch.peer) != Presence::present;
  };
  while (!std::ranges::all_of(watches_, is_settled) && patience_left() > Seconds::zero())
    tick(kMonitorsTick / 10);
  probe();
  cut_ = true;  // The connections that break from now on are not the peers' doing.
  table_.disconnect(gloo_);
  probe();
}

}  // namespace symmem::engine

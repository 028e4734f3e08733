#include "engine/hosts/fabric.hpp"

#include <thread>

#include "engine/threads.hpp"

namespace symmem::engine {
namespace {

using capi::Outcome;
using p2p::Presence;

/// The depth of a mailbox. With as many frames on their way, further packets share the next.
constexpr std::size_t kFramesInFlight = 8;
constexpr std::size_t kMostWaiterThreads = 4;

/// It counts the frames between two ranks, and may wrap.
using FrameCount = std::uint32_t;

/// Before its packets, a frame has its sender's presence and how many frames that rank has taken.
constexpr std::size_t kPrefixBytes = sizeof(Presence) + sizeof(FrameCount);

}  // namespace

/// All that the fabric's threads share. Every method needs the mutex.
class NetworkFabric::Streams : public std::enable_shared_from_this<Streams> {
 public:
  using Lock = std::unique_lock<std::mutex>;

  struct Job {
    Transfer transfer;
    std::optional<RequestId> request{};  ///< A frame has none.
    std::size_t end = 0;                 ///< Where a frame ends in the stream of packets.
  };

  /// The transfers of one peer, tag and direction. They end in order, so one thread waits for them.
  struct Lane {
    std::deque<Job> jobs{};
    bool scheduled = false;
  };

  struct Peer {
    Mailbox* mailbox = nullptr;  // Null for this rank, which writes straight to `unread`.
    std::vector<std::byte> unread{};
    std::size_t taken = 0;  // Of `unread`, or if that is empty, of the oldest frame's packets.
    std::vector<std::byte> unsent{};
    Presence said = Presence::present;  // The first byte of its last frame.
    bool owed_farewell = false;
    FrameCount frames_sent = 0;
    FrameCount frames_taken = 0;
    FrameCount frames_it_took = 0;
    std::size_t bytes_framed = 0;
    bool last_left_at_once = true;  // Of the packets that were written to it.
    /// The sends that wait for their frames to go, each with where it ends in the stream.
    std::deque<std::pair<RequestId, std::size_t>> leaving{};
    Lane frames{};
    Lane sends{};
    Lane receives{};
  };

  Streams(Network& of, std::size_t window)
      : network(of),
        longest_payload_(p2p::footprint(window / 4)),
        peers_(static_cast<std::size_t>(of.size())) {
    for (int rank = 0; rank < of.size(); ++rank) {
      if (rank == of.rank()) continue;
      peer(rank).mailbox =
          &of.add_mailbox(rank, Tag::packets, kFramesInFlight, kPrefixBytes + longest_payload_);
    }
  }

  Peer& peer(int rank) noexcept { return peers_[static_cast<std::size_t>(rank)]; }

  static void take_prefix(Peer& from, Bytes& frame) noexcept {
    from.said = take<Presence>(frame);
    from.frames_it_took = take<FrameCount>(frame);
  }

  static void pop(Peer& from) noexcept {
    from.mailbox->pop();
    ++from.frames_taken;
  }

  static bool has_spare_frame(const Peer& to) noexcept {
    return to.unsent.empty() && to.frames.jobs.size() < kFramesInFlight;
  }

  /// Whether the next frame is known to have its receive, and no message's data ahead of it.
  static bool leaves_at_once(const Peer& to) noexcept {
    return has_spare_frame(to) && to.frames_sent - to.frames_it_took < kFramesInFlight &&
           !to.sends.scheduled;
  }

  /// Moves the frames that have arrived to `unread`. Flow control bounds how many there can be.
  static void collect(Peer& from) noexcept {
    while (std::optional<Bytes> payload = from.mailbox ? from.mailbox->peek() : std::nullopt) {
      take_prefix(from, *payload);
      append(from.unread, *payload);
      pop(from);
    }
  }

  /// Takes the next bytes from `unread`, or else straight from the oldest frame.
  std::size_t read(Peer& from, std::span<std::byte> room) noexcept {
    std::optional<Bytes> frame =
        from.unread.empty() && from.mailbox ? from.mailbox->peek() : std::nullopt;
    if (frame) take_prefix(from, *frame);
    const Bytes rest = frame.value_or(Bytes(from.unread)).subspan(from.taken);
    const std::size_t count = std::min(room.size(), rest.size());
    std::copy_n(rest.data(), count, room.data());
    from.taken += count;
    if (count == rest.size()) {
      if (frame) pop(from);
      from.unread.clear();
      from.taken = 0;
    }
    if (count != 0) changed.notify_all();  // The packets may have been for another thread.
    return count;
  }

  /// Sends a packet in a frame of its own if it can, and otherwise queues it.
  void write(int rank, Parts packet) noexcept {
    Peer& to = peer(rank);
    to.last_left_at_once = leaves_at_once(to);
    if (has_spare_frame(to)) return send_frame(rank, Presence::present, packet);
    for (const Bytes part : packet) append(to.unsent, part);
  }

  /// Sends what is `unsent`, and then any farewell, as far as there are frames to spare.
  void flush(int rank) noexcept {
    Peer& to = peer(rank);
    std::size_t sent = 0;
    while ((sent < to.unsent.size() || to.owed_farewell) &&
           to.frames.jobs.size() < kFramesInFlight) {
      Bytes payload = Bytes(to.unsent).subspan(sent);
      payload = payload.first(std::min(payload.size(), longest_payload_));
      sent += payload.size();
      const bool last = sent == to.unsent.size() && std::exchange(to.owed_farewell, false);
      send_frame(rank, last ? farewell_ : Presence::present, std::array{payload});
    }
    to.unsent.erase(to.unsent.begin(), to.unsent.begin() + static_cast<std::ptrdiff_t>(sent));
  }

  void schedule(int rank, Lane& lane) noexcept {
    if (std::exchange(lane.scheduled, true)) return;
    scheduled_.emplace_back(rank, &lane);
    find_waiter();
  }

  /// The waiters send the farewells, since this may run as the process exits, when torch's
  /// thread-local state has gone.
  void say_farewell(Presence how) noexcept {
    farewell_ = how;
    for (int rank = 0; Peer& to : peers_) {
      to.owed_farewell = to.mailbox != nullptr;
      schedule(rank++, to.frames);
    }
    changed.notify_all();
  }

  void tick() noexcept {
    for (Peer& from : peers_) collect(from);
    find_waiter();  // It may have been impossible to start one.
  }

  /// Waits until the lanes for which `is_busy` holds have drained, for at most `limit`. Then it
  /// drops all transfers that are left, and cuts the network.
  template <class IsBusy>
  void drain(Lock& lock, Seconds limit, const IsBusy& is_busy) noexcept {
    if (changed.wait_for(lock, limit, [&] { return std::ranges::none_of(peers_, is_busy); }))
      return;
    dropping_ = true;
    network.cut();
    while (std::ranges::any_of(peers_, is_busy)) {
      if (scheduled_.empty()) {
        changed.wait(lock);
      } else {
        serve_next(lock);
      }
    }
  }

  void finish(Lock& lock) noexcept {
    for (int rank = 0; Peer& to : peers_) schedule(rank++, to.frames);
    drain(lock, network.patience_left(), [](const Peer& to) { return to.frames.scheduled; });
    finished_ = true;
    wanted_.notify_all();
    changed.wait(lock, [this] { return waiters_ == 0; });
  }

  Network& network;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<RequestId> carried;

 private:
  void send_frame(int rank, Presence said, Parts packets) noexcept {
    Peer& to = peer(rank);
    std::vector parts{bytes_of(said), bytes_of(to.frames_taken)};
    parts.insert(parts.end(), packets.begin(), packets.end());
    for (const Bytes part : packets) to.bytes_framed += part.size();
    ++to.frames_sent;
    to.frames.jobs.push_back(
        {network.send(rank, Tag::packets, frame_of(parts)), std::nullopt, to.bytes_framed});
    // Few sends need to know that their frame has gone, so a thread is woken only for several.
    if (to.frames.jobs.size() >= kFramesInFlight / 2) schedule(rank, to.frames);
  }

  void find_waiter() noexcept {
    if (scheduled_.empty()) return;
    wanted_.notify_one();
    if (idle_ >= scheduled_.size() || waiters_ == kMostWaiterThreads) return;
    if (!start_thread([self = shared_from_this()] { self->serve(); })) return;
    ++waiters_;
    ++idle_;
  }

  void serve() noexcept {
    Lock lock(mutex);
    const auto has_news = [this] { return finished_ || !scheduled_.empty(); };
    while (wanted_.wait_for(lock, Seconds(1), has_news) && !scheduled_.empty()) {
      --idle_;
      serve_next(lock);
      ++idle_;
    }
    --idle_;
    --waiters_;
    changed.notify_all();
  }

  /// Takes one nap on a lane's oldest transfer. So stalled peers hold up the others only a little.
  void serve_next(Lock& lock) noexcept {
    const auto [rank, lane] = scheduled_.front();
    scheduled_.pop_front();
    Peer& other = peer(rank);
    if (lane == &other.frames && !dropping_) flush(rank);
    if (!lane->jobs.empty() && !dropping_) {
      Job& job = lane->jobs.front();
      // A peer's farewell comes after all the data that it will ever send.
      const bool in_vain = lane == &other.receives && other.said != Presence::present;
      lock.unlock();
      const Outcome outcome = network.nap(job.transfer);
      lock.lock();
      if (outcome == Outcome::done) {
        if (job.request) carried.push_back(*job.request);
        for (; !other.leaving.empty() && other.leaving.front().second <= job.end;
             other.leaving.pop_front())
          carried.push_back(other.leaving.front().first);
        lane->jobs.pop_front();
      } else if (outcome == Outcome::failed || (in_vain && job.transfer.has_missed_its_end())) {
        lane->jobs.clear();
      }
    }
    if (dropping_) lane->jobs.clear();
    if (lane == &other.frames && !dropping_) flush(rank);
    if (lane->jobs.empty()) {
      lane->scheduled = false;
      if (lane == &other.frames) other.leaving.clear();  // Their frames have failed.
    } else {
      scheduled_.emplace_back(rank, lane);
    }
    if (lane != &other.frames || !lane->scheduled || !carried.empty()) changed.notify_all();
  }

  const std::size_t longest_payload_;
  std::deque<Peer> peers_;
  std::deque<std::pair<int, Lane*>> scheduled_;  // The lanes that wait for a thread.
  std::condition_variable wanted_;
  std::size_t waiters_ = 0;
  std::size_t idle_ = 0;
  Presence farewell_ = Presence::present;
  bool dropping_ = false;
  bool finished_ = false;
};

NetworkFabric::NetworkFabric(std::shared_ptr<Network> network)
    : Fabric(network->rank(), network->size()),
      network_(std::move(network)),
      streams_(std::make_shared<Streams>(*network_, window)) {
  network_->on_tick([streams = streams_] {
    const std::scoped_lock lock(streams->mutex);
    streams->tick();
  });
}

NetworkFabric::~NetworkFabric() {
  if (fork_guard_.inherited()) return;
  stop_carrying();
  Streams::Lock lock(streams_->mutex);
  streams_->finish(lock);
}

std::size_t NetworkFabric::write(int to, Parts packet, host::Way /*way*/) noexcept {
  const std::scoped_lock lock(streams_->mutex);
  if (to == rank) {
    std::vector<std::byte>& unread = streams_->peer(to).unread;
    if (unread.size() > window) return 0;
    for (const Bytes part : packet) append(unread, part);
    streams_->changed.notify_all();
  } else {
    streams_->write(to, packet);
  }
  std::size_t count = 0;
  for (const Bytes part : packet) count += part.size();
  return count;
}

bool NetworkFabric::has_room(int to, std::size_t /*nbytes*/) noexcept {
  const std::scoped_lock lock(streams_->mutex);
  return to != rank && Streams::leaves_at_once(streams_->peer(to));
}

bool NetworkFabric::finishes_later(int to, RequestId request) noexcept {
  const std::scoped_lock lock(streams_->mutex);
  Streams::Peer& peer = streams_->peer(to);
  if (peer.last_left_at_once) return false;
  if (peer.frames.jobs.empty()) return false;  // A waiter has been quicker.
  peer.leaving.emplace_back(request, peer.bytes_framed + peer.unsent.size());
  streams_->schedule(to, peer.frames);
  return true;
}

std::size_t NetworkFabric::read(int from, std::span<std::byte> room) noexcept {
  const std::scoped_lock lock(streams_->mutex);
  return streams_->read(streams_->peer(from), room);
}

void NetworkFabric::send_data(int to, Bytes data, RequestId request) noexcept {
  Transfer transfer = network_->send(to, Tag::message_data, data);
  const std::scoped_lock lock(streams_->mutex);
  Streams::Lane& lane = streams_->peer(to).sends;
  lane.jobs.push_back({std::move(transfer), request});
  streams_->schedule(to, lane);
}

void NetworkFabric::receive_data(int from, std::span<std::byte> room, RequestId request) noexcept {
  const std::scoped_lock lock(streams_->mutex);
  Streams::Peer& peer = streams_->peer(from);
  if (peer.said != Presence::present) return;
  peer.receives.jobs.push_back({network_->receive(from, Tag::message_data, room), request});
  streams_->schedule(from, peer.receives);
}

std::optional<p2p::Fabric::RequestId> NetworkFabric::take_carried() noexcept {
  const std::scoped_lock lock(streams_->mutex);
  if (streams_->carried.empty()) return std::nullopt;
  const RequestId oldest = streams_->carried.front();
  streams_->carried.pop_front();
  return oldest;
}

// Data that is under way gets a moment to arrive, since dropping it ends the group's collectives.
void NetworkFabric::stop_carrying() noexcept {
  Streams::Lock lock(streams_->mutex);
  streams_->drain(lock, Seconds(1), [](const Streams::Peer& peer) {
    return peer.sends.scheduled || peer.receives.scheduled;
  });
  streams_->carried.clear();
}

Presence NetworkFabric::presence(int of, bool /*thorough*/) const noexcept {
  const Presence connection = network_->presence(of);
  const std::scoped_lock lock(streams_->mutex);
  Streams::Peer& peer = streams_->peer(of);
  if (connection != Presence::present) Streams::collect(peer);
  if (peer.sends.scheduled || peer.receives.scheduled || !peer.leaving.empty())
    return Presence::present;
  return peer.said == Presence::present ? connection : peer.said;
}

void NetworkFabric::leave(Presence how) noexcept {
  const std::scoped_lock lock(streams_->mutex);
  streams_->say_farewell(how);
}

bool NetworkFabric::wait(Caller& caller, const std::function<bool()>& ready,
                         const std::function<void()>& inspect) {
  constexpr Seconds kYieldFor{200e-6};
  constexpr Seconds kLongestNap{1e-3};
  constexpr Seconds kInspectEvery{20e-3};
  if (ready()) return true;
  caller.will_block();
  const Clock::time_point start = Clock::now();
  while (Clock::now() - start < kYieldFor) {
    std::this_thread::yield();
    if (ready()) return true;
  }
  for (Clock::time_point inspected{};;) {
    if (Clock::now() - inspected > kInspectEvery) {
      caller.check_interrupt();
      inspect();
      inspected = Clock::now();
    }
    if (ready()) return true;
    const Seconds left = caller.time_left();
    if (left <= Seconds::zero()) return false;
    const Seconds waited = Clock::now() - start;
    Streams::Lock lock(streams_->mutex);
    if (streams_->carried.empty())
      streams_->changed.wait_for(lock, std::min({waited / 16, kLongestNap, left}));
  }
}

}  // namespace symmem::engine

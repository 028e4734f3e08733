#include "p2p/socket_fabric.hpp"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <thread>

namespace symmem::p2p {
namespace {

/// Half of the least that Linux, by default, takes for a socket that is not being read.
constexpr std::size_t kSocketWindow = std::size_t{32} << 10U;
constexpr std::size_t kReadAhead = 2048;

}  // namespace

/// Registers a sleeping thread, so that another thread that takes its epoll event can wake it.
class SocketFabric::Sleeper {
 public:
  explicit Sleeper(SocketFabric& fabric) : fabric_(fabric), alarm_(::eventfd(0, EFD_CLOEXEC)) {
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.sleepers_.push_back(alarm_.get());
  }
  Sleeper(const Sleeper&) = delete;
  Sleeper& operator=(const Sleeper&) = delete;
  ~Sleeper() {
    const std::scoped_lock lock(fabric_.mutex_);
    std::erase(fabric_.sleepers_, alarm_.get());
  }

  /// If there was no descriptor to spare for the alarm, the nap's end takes its place.
  void nap(Seconds limit) const noexcept {
    std::array<pollfd, 2> watched{{{fabric_.epoll_.get(), POLLIN, 0}, {alarm_.get(), POLLIN, 0}}};
    ::poll(watched.data(), watched.size(), net::milliseconds_in(limit));
  }

 private:
  SocketFabric& fabric_;
  host::Descriptor alarm_;
};

SocketFabric::SocketFabric(net::Sockets sockets)
    : Fabric(net::own_rank(sockets), static_cast<int>(sockets.size()), kSocketWindow),
      epoll_(::epoll_create1(EPOLL_CLOEXEC)) {
  for (std::unique_ptr<net::Socket>& socket : sockets) {
    epoll_event wanted{EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.u64 = connections_.size()}};
    if (socket && ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket->fd(), &wanted) != 0) {
      throw Error(ErrorKind::backend_unavailable,
                  "cannot watch the connections to other hosts (see ulimit -n)");
    }
    connections_.push_back({std::move(socket)});
  }
}

SocketFabric::~SocketFabric() {
  if (fork_guard_.inherited()) return;
  constexpr Seconds kLongestStall{2};
  std::size_t least = SIZE_MAX;
  for (Clock::time_point fell = Clock::now(); Clock::now() - fell < kLongestStall;) {
    std::size_t left = 0;
    for (const Connection& connection : connections_)
      left += connection.used ? connection.socket->undelivered() : 0;
    if (left == 0) return;
    if (left < std::exchange(least, std::min(least, left))) fell = Clock::now();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void SocketFabric::poll() noexcept {
  std::array<epoll_event, 64> events;  // NOLINT(*-member-init)
  for (int count = events.size(); count == std::ssize(events);) {
    count = ::epoll_wait(epoll_.get(), events.data(), events.size(), 0);
    for (const epoll_event& event :
         std::span(events).first(static_cast<std::size_t>(std::max(count, 0)))) {
      Connection& connection = connections_[event.data.u64];
      connection.ended |= (event.events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
      connection.readable |= connection.ended || (event.events & EPOLLIN) != 0;
      connection.writable |= (event.events & EPOLLOUT) != 0;
    }
    moved(count > 0 ? 1 : 0);
  }
}

/// Wakes the sleeping threads if any bytes have moved, and returns `count`.
std::size_t SocketFabric::moved(std::size_t count) noexcept {
  if (count == 0) return 0;
  const std::scoped_lock lock(mutex_);
  for (const int alarm : sleepers_) ::eventfd_write(alarm, 1);
  return count;
}

std::size_t SocketFabric::write(int to, Parts packet) noexcept {
  Connection& connection = connections_[static_cast<std::size_t>(to)];
  std::size_t length = 0;
  for (const Bytes part : packet) length += part.size();
  if (!connection.socket) {
    if (connection.inbox.size() > window) return 0;
    for (const Bytes part : packet) append(connection.inbox, part);
    return moved(length);
  }
  if (!connection.writable || connection.ended) return 0;
  const std::size_t count = connection.socket->write(packet).value_or(0);
  connection.writable = count != 0;
  connection.used = true;
  return moved(count);
}

std::size_t SocketFabric::receive(Connection& connection, std::span<std::byte> room) noexcept {
  const std::size_t count = connection.socket->read(room).value_or(0);
  connection.readable = count != 0;
  return count;
}

std::size_t SocketFabric::read(int from, std::span<std::byte> room) noexcept {
  Connection& connection = connections_[static_cast<std::size_t>(from)];
  if (connection.inbox.empty()) {
    if (!connection.readable) return 0;
    if (room.size() >= kReadAhead) return moved(receive(connection, room));
    connection.inbox.resize(kReadAhead);
    connection.inbox.resize(receive(connection, connection.inbox));
  }
  const std::size_t count = std::min(room.size(), connection.inbox.size() - connection.taken);
  std::copy_n(connection.inbox.data() + connection.taken, count, room.data());
  connection.taken += count;
  if (connection.taken == connection.inbox.size()) {
    connection.inbox.clear();
    connection.taken = 0;
  }
  return moved(count);
}

Presence SocketFabric::presence(int of, bool /*thorough*/) const noexcept {
  return connections_[static_cast<std::size_t>(of)].ended ? Presence::dead : Presence::present;
}

void SocketFabric::leave(Presence how,
                         std::span<const std::vector<std::byte>> unfinished) noexcept {
  const Packet farewell{.kind = Packet::Kind::farewell, .presence = how};
  std::vector<net::Parting> partings;
  for (std::size_t peer = 0; peer < connections_.size(); ++peer) {
    if (!connections_[peer].socket) continue;
    net::Parting& parting = partings.emplace_back(net::Parting{connections_[peer].socket.get()});
    if (connections_[peer].ended) continue;
    parting.bytes = unfinished[peer];
    append(parting.bytes, bytes_of(farewell));
  }
  net::stop_writing(std::move(partings));
  moved(1);
}

bool SocketFabric::wait(Caller& caller, const std::function<bool()>& ready,
                        const std::function<void()>& inspect) {
  if (ready()) return true;
  caller.will_block();
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < net::kYieldFor;) {
    std::this_thread::yield();
    if (ready()) return true;
  }
  for (;;) {
    caller.check_interrupt();
    const Sleeper sleeper(*this);
    inspect();
    if (ready()) return true;
    const Seconds left = caller.time_left();
    if (left <= Seconds::zero()) return false;
    sleeper.nap(left);
    if (ready()) return true;
  }
}

}  // namespace symmem::p2p

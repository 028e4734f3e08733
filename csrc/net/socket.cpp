#include "net/socket.hpp"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <thread>

#include "core/process.hpp"

namespace symmem::net {
namespace {

std::optional<std::size_t> count_of(ssize_t result) noexcept {
  if (result >= 0) return static_cast<std::size_t>(result);
  if (errno == EAGAIN || errno == EINTR) return 0;
  return std::nullopt;
}

}  // namespace

Socket::Socket(int fd) : fd_(fd) {
  const std::scoped_lock lock(fork_mutex());
  close_on_fork(&fd_);
}

Socket::~Socket() {
  const std::scoped_lock lock(fork_mutex());
  keep_on_fork(&fd_);
  if (fd_ >= 0) ::close(fd_);
}

std::optional<std::size_t> Socket::write(Parts parts) const noexcept {
  std::array<iovec, 3> pieces{};
  std::ranges::transform(parts, pieces.begin(), [](Bytes part) {
    return iovec{const_cast<std::byte*>(part.data()), part.size()};
  });
  msghdr message{};
  message.msg_iov = pieces.data();
  message.msg_iovlen = parts.size();
  return count_of(::sendmsg(fd_, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

std::optional<std::size_t> Socket::read(std::span<std::byte> room) const noexcept {
  const ssize_t result = ::recv(fd_, room.data(), room.size(), MSG_DONTWAIT);
  return result == 0 ? std::nullopt : count_of(result);
}

void Socket::peek(std::vector<std::byte>& unread) const {
  int waiting = 0;
  if (::ioctl(fd_, SIOCINQ, &waiting) != 0) return;
  const std::size_t before = unread.size();
  unread.resize(before + static_cast<std::size_t>(waiting));
  const ssize_t result =
      ::recv(fd_, unread.data() + before, unread.size() - before, MSG_DONTWAIT | MSG_PEEK);
  unread.resize(before + count_of(result).value_or(0));
}

std::size_t Socket::undelivered() const noexcept {
  int unacknowledged = 0;
  pollfd ended{fd_, POLLRDHUP, 0};
  if (::ioctl(fd_, SIOCOUTQ, &unacknowledged) != 0 || ::poll(&ended, 1, 0) > 0) return 0;
  return static_cast<std::size_t>(unacknowledged);
}

void stop_writing(std::vector<Parting> partings) noexcept {
  for (Caller patience(Seconds(0.25));;) {
    const bool last_try = patience.time_left() <= Seconds::zero();
    std::erase_if(partings, [&](Parting& each) {
      const std::size_t count =
          each.socket->write(std::array{Bytes(each.bytes)}).value_or(each.bytes.size());
      each.bytes.erase(each.bytes.begin(), each.bytes.begin() + static_cast<std::ptrdiff_t>(count));
      if (!each.bytes.empty() && !last_try) return false;
      ::shutdown(each.socket->fd(), SHUT_WR);
      return true;
    });
    if (partings.empty()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

int own_rank(const Sockets& sockets) noexcept {
  return static_cast<int>(std::ranges::find(sockets, Sockets::value_type()) - sockets.begin());
}

int milliseconds_in(Seconds span) noexcept {
  const Seconds bounded = std::clamp(span, Seconds::zero(), kLongestNap);
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(bounded).count());
}

}  // namespace symmem::net

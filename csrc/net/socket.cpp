#include "net/socket.hpp"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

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

void Socket::stop_writing() const noexcept { ::shutdown(fd_, SHUT_WR); }

bool Socket::delivered() const noexcept {
  int unacknowledged = 0;
  pollfd ended{fd_, POLLRDHUP, 0};
  return ::ioctl(fd_, SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0 ||
         ::poll(&ended, 1, 0) > 0;
}

int own_rank(const Sockets& sockets) noexcept {
  return static_cast<int>(std::ranges::find(sockets, Sockets::value_type()) - sockets.begin());
}

int milliseconds_in(Seconds span) noexcept {
  const Seconds bounded = std::clamp(span, Seconds::zero(), kLongestNap);
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(bounded).count());
}

}  // namespace symmem::net

// TCP connections between ranks. Python makes them, in symmem/_bootstrap/tcp.py.
#pragma once

#include <memory>
#include <optional>

#include "core/exchange.hpp"

namespace symmem::net {

/// No method waits. A forked child closes its copy at once, so it never hides the parent's death.
class Socket {
 public:
  /// Takes `fd` over.
  explicit Socket(int fd);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  [[nodiscard]] int fd() const noexcept { return fd_; }

  /// These return the number of bytes that they moved, or nothing if the connection has ended.
  /// There are at most three `parts`, and `room` is not empty.
  [[nodiscard]] std::optional<std::size_t> write(Parts parts) const noexcept;
  [[nodiscard]] std::optional<std::size_t> read(std::span<std::byte> room) const noexcept;

  /// Appends all that `read` could return now, and leaves it unread.
  void peek(std::vector<std::byte>& unread) const;

  /// The bytes written that the peer's kernel has yet to take, or 0 if it never will.
  [[nodiscard]] std::size_t undelivered() const noexcept;

 private:
  int fd_;
};

/// A connection to each rank of a group, with null in this rank's own place.
using Sockets = std::vector<std::unique_ptr<Socket>>;
int own_rank(const Sockets& sockets) noexcept;

/// The last bytes for a connection.
struct Parting {
  const Socket* socket;
  std::vector<std::byte> bytes{};
};

/// Writes them, waiting a moment for room if it must. Each peer reads what has been written, and
/// then finds the connection ended.
void stop_writing(std::vector<Parting> partings) noexcept;

/// How long a wait for the network polls before it sleeps, and the longest that it then sleeps
/// without looking for Ctrl-C.
constexpr Seconds kYieldFor{200e-6};
constexpr Seconds kLongestNap{50e-3};

/// For poll(2).
int milliseconds_in(Seconds span) noexcept;

}  // namespace symmem::net

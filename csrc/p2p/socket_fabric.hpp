// The Fabric of a group that spans hosts: a TCP connection between each pair of ranks.
#pragma once

#include <mutex>

#include "core/process.hpp"
#include "host/os.hpp"
#include "net/socket.hpp"
#include "p2p/fabric.hpp"

namespace symmem::p2p {

class SocketFabric final : public Fabric {
 public:
  explicit SocketFabric(net::Sockets sockets);
  SocketFabric(const SocketFabric&) = delete;
  SocketFabric& operator=(const SocketFabric&) = delete;
  /// Waits while the peers' kernels are taking what was sent, since closing could discard it.
  ~SocketFabric() override;

  void poll() noexcept override;
  std::size_t write(int to, Parts packet) noexcept override;
  std::size_t read(int from, std::span<std::byte> room) noexcept override;
  [[nodiscard]] Presence presence(int of, bool thorough) const noexcept override;
  void leave(Presence how, std::span<const std::vector<std::byte>> unfinished) noexcept override;
  [[nodiscard]] bool wait(Caller& caller, const std::function<bool()>& ready,
                          const std::function<void()>& inspect) override;

 private:
  class Sleeper;

  struct Connection {
    std::unique_ptr<net::Socket> socket;  // Null for this rank, which writes straight to `inbox`.
    // These say what epoll last reported. It reports only changes, so a failed call clears a flag.
    bool readable = false;
    bool writable = true;
    bool ended = false;
    bool used = false;  // Whether a packet has been written.
    // Bytes read ahead, so that a small packet takes one system call.
    std::vector<std::byte> inbox{};
    std::size_t taken = 0;
  };

  static std::size_t receive(Connection& connection, std::span<std::byte> room) noexcept;
  std::size_t moved(std::size_t count) noexcept;

  ForkGuard fork_guard_;
  std::vector<Connection> connections_;
  host::Descriptor epoll_;

  std::mutex mutex_;           // Guards `sleepers_`.
  std::vector<int> sleepers_;  // An eventfd for each thread that is about to sleep in `wait`.
};

}  // namespace symmem::p2p

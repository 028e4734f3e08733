// The Fabric of a group that spans hosts.
#pragma once

#include "engine/hosts/network.hpp"
#include "p2p/fabric.hpp"

namespace symmem::engine {

/// Packets travel in frames, to a Mailbox at each peer. The data of a message that is clear to send
/// is a transfer of its own, from the sender's memory to the receiver's.
///
/// A frame stays in this process until the peer has a receive posted for it. So each frame says how
/// many its sender has taken. Where that leaves doubt, a send finishes once its frame has gone.
///
/// A thread that waits for packets looks at the mailboxes between short naps, since it can block on
/// only one. While none does, the network's monitor empties them. A few more threads block on the
/// other transfers for as long as there are any.
class NetworkFabric final : public p2p::Fabric {
 public:
  explicit NetworkFabric(std::shared_ptr<Network> network);
  NetworkFabric(const NetworkFabric&) = delete;
  NetworkFabric& operator=(const NetworkFabric&) = delete;
  /// Waits for the last frames to go, for as long as the network has patience.
  ~NetworkFabric() override;

  std::size_t write(int to, Parts packet, host::Way way) noexcept override;
  std::size_t read(int from, std::span<std::byte> room) noexcept override;
  [[nodiscard]] bool has_room(int to, std::size_t nbytes) noexcept override;
  [[nodiscard]] bool finishes_later(int to, RequestId request) noexcept override;

  [[nodiscard]] bool carries_data(int peer) const noexcept override { return peer != rank; }
  void send_data(int to, Bytes data, RequestId request) noexcept override;
  void receive_data(int from, std::span<std::byte> room, RequestId request) noexcept override;
  [[nodiscard]] std::optional<RequestId> take_carried() noexcept override;
  void stop_carrying() noexcept override;

  [[nodiscard]] p2p::Presence presence(int of, bool thorough) const noexcept override;
  void leave(p2p::Presence how) noexcept override;
  [[nodiscard]] bool wait(Caller& caller, const std::function<bool()>& ready,
                          const std::function<void()>& inspect) override;

 private:
  class Streams;

  ForkGuard fork_guard_;
  const std::shared_ptr<Network> network_;
  /// The monitor shares this, so a forked child never destroys it.
  const std::shared_ptr<Streams> streams_;
};

}  // namespace symmem::engine

// The connections over which a group's collectives cross hosts.
#pragma once

#include <poll.h>

#include <mutex>

#include "net/socket.hpp"

namespace symmem::net {

/// Ranks run the same steps in the same order, so frames need no tags: each transfer sends at most
/// one to each peer, and receives at most one from each.
///
/// A rank that stops, for whatever reason, sends every peer a farewell that gives the reason, and
/// ends its connections. So a failure spreads with its first cause, and a connection that ends
/// without a farewell means a death.
///
/// One thread at a time may use it, but any thread may call `leave`.
class Mesh {
 public:
  struct Send {
    int peer;
    Bytes data;
  };

  struct Receive {
    int peer;
    /// Exactly as long as the frame; or, if that is unknown, `resized` is made to fit it.
    std::span<std::byte> room{};
    std::vector<std::byte>* resized = nullptr;
  };

  explicit Mesh(Sockets sockets);

  /// Does all at once. If it throws, only `leave` and `diagnose` may follow.
  void transfer(std::span<const Send> sends, std::span<const Receive> receives, Caller& caller);

  /// Whether any peer has left or died.
  [[nodiscard]] bool any_ended() const noexcept;

  /// After a failure: its likeliest cause, if the connections that have ended tell of one.
  [[nodiscard]] std::optional<Error> diagnose();

  /// Sends the farewells, unless it has already, and ends a transfer in progress. The kind `usage`
  /// means an orderly departure.
  void leave(const Error& why) noexcept;

 private:
  struct Header {
    static constexpr std::uint64_t kData = ~std::uint64_t{0};
    std::uint64_t length = 0;
    std::uint64_t farewell = kData;  ///< Otherwise an ErrorKind, and the payload is a message.
  };

  struct Link {
    std::unique_ptr<Socket> socket;
    std::size_t written = 0;  // Of the frame that is being sent. The mutex guards it.
    Header header{};          // Of the frame that is being received.
    std::size_t header_read = 0;
    std::size_t payload_read = 0;

    /// Says whether the header is whole. Nothing if the connection ended first.
    std::optional<bool> read_header() noexcept;
    /// Skips all data, and returns the farewell if there is one.
    std::optional<Error> drain();
    /// Whether the connection has an orderly farewell still to be read.
    [[nodiscard]] bool ends_in_order() const;
  };

  // These do what they can without waiting, and say whether they have finished.
  bool advance(const Send& send);
  bool advance(const Receive& receive);
  bool await(std::span<pollfd> jobs, Caller& caller);
  void check_bystanders() const;

  std::vector<Link> links_;
  mutable std::vector<pollfd> endings_;  // By rank, for asking which connections have ended.
  std::mutex mutex_;                     // Guards writing. Never held while waiting.
  std::optional<Error> left_;
};

}  // namespace symmem::net

// What the ranks say to each other about messages.
#pragma once

#include <array>
#include <cstdint>

#include "core/bytes.hpp"
#include "core/error.hpp"
#include "host/os.hpp"

namespace symmem::p2p {

/// A rank is `cut_off` if its connection was closed, at either end, to give up a transfer.
enum class Presence : std::uint8_t { present, left, gave_up, cut_off, dead };

/// The error for a wait that needs a rank which is not present.
inline Error absence_of(int rank, Presence presence) {
  switch (presence) {
    case Presence::left:
      return Error(ErrorKind::peer_lost, "rank ", rank, " has left the group");
    case Presence::gave_up:
      return Error(ErrorKind::peer_timeout, "rank ", rank, " timed out or was interrupted");
    case Presence::cut_off:
      return Error(ErrorKind::peer_timeout, "the connection to rank ", rank,
                   " has been closed, since a rank gave up in the middle of a transfer");
    default:
      return Error(ErrorKind::peer_lost, "rank ", rank, " exited or was killed");
  }
}

/// The header of a packet. Its payload follows, padded to the header's size, which is a cache line.
struct Packet {
  enum class Kind : std::uint8_t {
    eager,          ///< A small message, with its payload.
    ready_to_send,  ///< Announces a message, whose data stays with the sender for now.
    clear_to_send,  ///< The reply once a receive has matched it.
    reject,         ///< The reply if that receive has room for only `nbytes`.
    pulled,         ///< The reply once the receiver has pulled the data.
    data,           ///< The next bytes of a message that is clear to send.
    credit,         ///< Says that receives have matched a further `nbytes` of eager packets.
  };

  Kind kind{};
  std::array<std::uint8_t, 3> unused{};
  std::uint32_t length = 0;  ///< The bytes of this packet's payload.
  std::int64_t tag = 0;
  std::uint64_t nbytes = 0;   ///< The bytes of the whole message.
  std::uint64_t send = 0;     ///< The sender's request.
  std::uint64_t receive = 0;  ///< The receiver's request.
  /// A ready-to-send has this if it asks the receiver to pull the data.
  host::ForeignMemory source{};

  // A header has no room to spare, so these two use fields that their kinds have no other use for.
  /// In a ready-to-send, the token with which to read `source`.
  [[nodiscard]] std::uint64_t& token() noexcept { return receive; }
  /// In the reply to a pull, how long the copy took.
  [[nodiscard]] std::uint64_t& nanoseconds() noexcept { return nbytes; }
};
static_assert(sizeof(Packet) == 64);

/// The bytes of a packet with this much payload.
constexpr std::size_t footprint(std::size_t length) noexcept {
  return sizeof(Packet) + round_up(length, sizeof(Packet));
}

inline Error too_long(int sender, int receiver, const Packet& message, std::size_t room) {
  return Error(ErrorKind::asymmetry, "a message is longer than its receive:\n  rank ", sender,
               ": send(", message.nbytes, " bytes, tag ", message.tag, ")\n  rank ", receiver,
               ": recv(", room, " bytes, tag ", message.tag, ")");
}

}  // namespace symmem::p2p

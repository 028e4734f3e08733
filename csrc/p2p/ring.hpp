// One direction between two ranks: a bounded queue of packets in shared memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/bytes.hpp"

namespace symmem::p2p {

struct Packet {
  enum class Kind : std::uint8_t {
    eager,          ///< A small message, with its payload.
    ready_to_send,  ///< Announces a message, whose data stays with the sender for now.
    clear_to_send,  ///< The reply once a receive has matched it.
    reject,         ///< The reply if that receive has room for only `nbytes`.
    data,           ///< The next bytes of a message that is clear to send.
  };

  Kind kind{};
  std::uint32_t length = 0;  ///< Of the payload that follows.
  std::int64_t tag = 0;
  std::uint64_t nbytes = 0;   ///< Of the whole message.
  std::uint64_t send = 0;     ///< The sender's request.
  std::uint64_t receive = 0;  ///< The receiver's request.
};

/// A view of the queue, for its one writer or its one reader. Neither ever waits here.
class Ring {
 public:
  /// Byte counts since the start. They lie apart from the packets, so that polling an unused ring
  /// gives it no pages.
  struct Cursors {
    // Both sequentially consistent, to pair with the Doorbell. The first publishes packets, and the
    // second hands their room back.
    alignas(64) std::atomic<std::uint64_t> written;
    alignas(64) std::atomic<std::uint64_t> read;
    // The footprints of the eager messages that receives have matched. It orders nothing.
    std::atomic<std::uint64_t> matched;
  };

  /// The room that a packet takes. Packets start on cache lines, so only a payload can wrap around.
  static constexpr std::size_t footprint(std::size_t length) noexcept {
    return round_up(sizeof(Packet) + length, 64);
  }

  /// The size of `space` is a power of two.
  Ring(Cursors& cursors, std::span<std::byte> space) noexcept : cursors_(&cursors), space_(space) {}

  [[nodiscard]] std::size_t capacity() const noexcept { return space_.size(); }
  [[nodiscard]] std::atomic<std::uint64_t>& matched() const noexcept { return cursors_->matched; }

  /// Several packets fit at once, so that the writer's copy overlaps the reader's.
  [[nodiscard]] std::size_t longest_payload() const noexcept {
    return (capacity() / 4) - sizeof(Packet);
  }

  /// Says whether there was room.
  [[nodiscard]] bool push(Packet packet, Bytes payload = {}) noexcept {
    const std::uint64_t end = position_ + footprint(payload.size());
    if (end - cursors_->read.load() > capacity()) return false;
    packet.length = static_cast<std::uint32_t>(payload.size());
    std::memcpy(&space_[wrap(position_)], &packet, sizeof packet);
    const std::size_t at = wrap(position_ + sizeof packet);
    const std::size_t before_end = std::min(payload.size(), capacity() - at);
    std::copy_n(payload.data(), before_end, &space_[at]);
    std::ranges::copy(payload.subspan(before_end), space_.data());
    cursors_->written.store(position_ = end);
    return true;
  }

  [[nodiscard]] bool empty() const noexcept { return cursors_->written.load() == position_; }

  [[nodiscard]] Packet front() const noexcept {
    Packet packet;
    std::memcpy(&packet, &space_[wrap(position_)], sizeof packet);
    return packet;
  }

  /// Copies out as much of the front packet's payload as `to` holds.
  void copy_payload(std::span<std::byte> to) const noexcept {
    const std::size_t at = wrap(position_ + sizeof(Packet));
    const std::size_t before_end = std::min(to.size(), capacity() - at);
    std::copy_n(&space_[at], before_end, to.data());
    std::copy_n(space_.data(), to.size() - before_end, to.subspan(before_end).data());
  }

  void pop(const Packet& packet) noexcept {
    cursors_->read.store(position_ += footprint(packet.length));
  }

 private:
  [[nodiscard]] std::size_t wrap(std::uint64_t position) const noexcept {
    return position & (capacity() - 1);
  }

  Cursors* cursors_;
  std::span<std::byte> space_;
  std::uint64_t position_ = 0;  // This end's own cursor.
};

}  // namespace symmem::p2p

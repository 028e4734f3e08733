// One direction between two ranks: a bounded queue of frames in shared memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/bytes.hpp"

namespace symmem::ops {

struct Frame {
  enum class Kind : std::uint8_t {
    whole,    ///< A small message, with its payload.
    offer,    ///< A message that stays with its sender until a receive matches it.
    accept,   ///< To the sender of an offer: go ahead.
    decline,  ///< To the sender of an offer: the receive has room for `nbytes` only.
    piece,    ///< The next bytes of an accepted offer.
  };

  Kind kind{};
  std::uint32_t length = 0;  ///< Of the payload that follows.
  std::int64_t tag = 0;
  std::uint64_t nbytes = 0;   ///< Of the whole message.
  std::uint64_t send = 0;     ///< The sender's ticket.
  std::uint64_t receive = 0;  ///< The receiver's ticket.
};

/// A view of the queue, for its one writer or its one reader. Neither ever waits here.
class Ring {
 public:
  /// Byte counts since the start. They lie apart from the frames, so that polling an unused ring
  /// gives it no pages.
  struct Cursors {
    // Both sequentially consistent, to pair with the Doorbell. The first publishes frames, and the
    // second hands their room back.
    alignas(64) std::atomic<std::uint64_t> written;
    alignas(64) std::atomic<std::uint64_t> read;
    // The footprints of the whole messages that receives have matched. It orders nothing.
    std::atomic<std::uint64_t> matched;
  };

  /// The room that a frame takes. Frames start on cache lines, so only a payload can wrap around.
  static constexpr std::size_t footprint(std::size_t length) noexcept {
    return round_up(sizeof(Frame) + length, 64);
  }

  /// The size of `space` is a power of two.
  Ring(Cursors& cursors, std::span<std::byte> space) noexcept : cursors_(&cursors), space_(space) {}

  [[nodiscard]] std::size_t capacity() const noexcept { return space_.size(); }
  [[nodiscard]] std::atomic<std::uint64_t>& matched() const noexcept { return cursors_->matched; }

  /// Several frames fit at once, so that the writer's copy overlaps the reader's.
  [[nodiscard]] std::size_t longest_payload() const noexcept {
    return (capacity() / 4) - sizeof(Frame);
  }

  /// Says whether there was room.
  [[nodiscard]] bool push(Frame frame, Bytes payload = {}) noexcept {
    const std::uint64_t end = position_ + footprint(payload.size());
    if (end - cursors_->read.load() > capacity()) return false;
    frame.length = static_cast<std::uint32_t>(payload.size());
    std::memcpy(&space_[wrap(position_)], &frame, sizeof frame);
    const std::size_t at = wrap(position_ + sizeof frame);
    const std::size_t before_end = std::min(payload.size(), capacity() - at);
    std::copy_n(payload.data(), before_end, &space_[at]);
    std::ranges::copy(payload.subspan(before_end), space_.data());
    cursors_->written.store(position_ = end);
    return true;
  }

  [[nodiscard]] bool empty() const noexcept { return cursors_->written.load() == position_; }

  [[nodiscard]] Frame front() const noexcept {
    Frame frame;
    std::memcpy(&frame, &space_[wrap(position_)], sizeof frame);
    return frame;
  }

  /// Copies out as much of the front frame's payload as `to` holds.
  void copy_payload(std::span<std::byte> to) const noexcept {
    const std::size_t at = wrap(position_ + sizeof(Frame));
    const std::size_t before_end = std::min(to.size(), capacity() - at);
    std::copy_n(&space_[at], before_end, to.data());
    std::copy_n(space_.data(), to.size() - before_end, to.subspan(before_end).data());
  }

  void pop(const Frame& frame) noexcept {
    cursors_->read.store(position_ += footprint(frame.length));
  }

 private:
  [[nodiscard]] std::size_t wrap(std::uint64_t position) const noexcept {
    return position & (capacity() - 1);
  }

  Cursors* cursors_;
  std::span<std::byte> space_;
  std::uint64_t position_ = 0;  // This end's own cursor.
};

}  // namespace symmem::ops

// One direction between two ranks: a bounded stream of bytes in shared memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/exchange.hpp"
#include "host/doorbell.hpp"

namespace symmem::p2p {

/// A view of the stream, for its one writer or its one reader. Neither ever waits here.
class Ring {
 public:
  /// Byte counts since the start. They lie apart from the bytes, so that polling an unused ring
  /// gives it no pages.
  struct Cursors {
    // Both sequentially consistent, to pair with the Doorbell. The first publishes bytes, and the
    // second hands their room back.
    alignas(64) std::atomic<std::uint64_t> written;
    alignas(64) std::atomic<std::uint64_t> read;
  };

  /// The size of `space` is a power of two. `far_end` is the doorbell of the rank at the other end.
  Ring(Cursors& cursors, std::span<std::byte> space, host::Doorbell& far_end) noexcept
      : cursors_(&cursors), space_(space), far_end_(&far_end) {}

  [[nodiscard]] bool has_room(std::size_t nbytes) noexcept {
    if (limit_ - position_ < nbytes) limit_ = cursors_->read.load() + space_.size();
    return limit_ - position_ >= nbytes;
  }

  std::size_t write(Parts parts) noexcept {
    const std::uint64_t start = position_;
    for (Bytes part : parts) {
      while (!part.empty()) {
        if (!has_room(1)) return publish(cursors_->written) - start;
        const std::span place = next(part.size());
        std::memcpy(place.data(), part.data(), place.size());
        part = part.subspan(place.size());
        if (position_ - published_ >= kStep) publish(cursors_->written);
      }
    }
    return publish(cursors_->written) - start;
  }

  std::size_t read(std::span<std::byte> room) noexcept {
    const std::uint64_t start = position_;
    while (!room.empty()) {
      if (position_ == limit_) limit_ = cursors_->written.load();
      const std::span place = next(room.size());
      if (place.empty()) break;
      std::memcpy(room.data(), place.data(), place.size());
      room = room.subspan(place.size());
      publish(cursors_->read);
    }
    return position_ - start;
  }

 private:
  /// Each end tells the other of its progress at this interval, so that their copies overlap.
  static constexpr std::size_t kStep = std::size_t{16} << 10U;

  /// Steps over as much of `wanted` as can be copied at once.
  std::span<std::byte> next(std::size_t wanted) noexcept {
    const std::size_t at = position_ & (space_.size() - 1);
    const std::size_t count = std::min({wanted, kStep, limit_ - position_, space_.size() - at});
    position_ += count;
    return space_.subspan(at, count);
  }

  std::uint64_t publish(std::atomic<std::uint64_t>& cursor) noexcept {
    if (published_ == position_) return position_;
    cursor.store(published_ = position_);
    far_end_->ring();
    return position_;
  }

  Cursors* cursors_;
  std::span<std::byte> space_;
  host::Doorbell* far_end_;
  std::uint64_t position_ = 0;   // This end's own cursor,
  std::uint64_t published_ = 0;  // what the other end knows of it,
  std::uint64_t limit_ = 0;      // and how far it may go without reading the other end's again.
};

}  // namespace symmem::p2p

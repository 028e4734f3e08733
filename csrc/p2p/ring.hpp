// One direction between two ranks: a bounded stream of bytes in shared memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/exchange.hpp"
#include "host/doorbell.hpp"
#include "host/tuner.hpp"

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
  Ring(Cursors& cursors, host::Beacon& readers_beacon, std::span<std::byte> space,
       host::Doorbell& far_end) noexcept
      : cursors_(&cursors), beacon_(&readers_beacon), space_(space), far_end_(&far_end) {}

  [[nodiscard]] bool has_room(std::size_t nbytes) noexcept {
    if (limit_ - position_ < nbytes) limit_ = cursors_->read.load() + space_.size();
    return limit_ - position_ >= nbytes;
  }

  [[nodiscard]] host::Distance distance_to_reader() noexcept {
    rangefinder_.sample(*beacon_);
    return rangefinder_.distance();
  }

  std::size_t write(Parts parts, host::Way way) noexcept {
    const std::size_t step = way.short_chunks ? short_step() : long_step();
    const std::uint64_t start = position_;
    for (Bytes part : parts) {
      while (!part.empty()) {
        if (!has_room(1)) return publish(cursors_->written) - start;
        const std::span place = next(std::min(part.size(), step));
        host::copy_bytes(place.data(), part.data(), place.size(), way.to_peer);
        part = part.subspan(place.size());
        if (position_ - published_ >= step) publish(cursors_->written);
      }
    }
    return publish(cursors_->written) - start;
  }

  std::size_t read(std::span<std::byte> room) noexcept {
    const std::uint64_t start = position_;
    while (!room.empty()) {
      if (position_ == limit_) look_for_more();
      const std::span place = next(std::min(room.size(), long_step()));
      if (place.empty()) break;
      std::memcpy(room.data(), place.data(), place.size());
      room = room.subspan(place.size());
      beacon_->light(publish(cursors_->read));
    }
    return position_ - start;
  }

 private:
  /// Each end tells the other of its progress after each step, so that their copies overlap.
  [[nodiscard]] std::size_t short_step() const noexcept {
    return std::min(std::size_t{16} << 10U, space_.size() / 2);
  }
  [[nodiscard]] std::size_t long_step() const noexcept {
    return std::max(short_step(), space_.size() / 4);
  }

  /// A packet's header is read before its payload. Prefetching lets their cache misses overlap.
  void look_for_more() noexcept {
    constexpr std::uint64_t kPrefetchBytes = 4096;
    limit_ = cursors_->written.load();
    for (std::uint64_t at = position_; at < std::min(limit_, position_ + kPrefetchBytes); at += 64)
      __builtin_prefetch(&space_[at & (space_.size() - 1)]);
  }

  /// Steps over as much of `wanted` as can be copied at once.
  std::span<std::byte> next(std::size_t wanted) noexcept {
    const std::size_t at = position_ & (space_.size() - 1);
    const std::size_t count = std::min({wanted, limit_ - position_, space_.size() - at});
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
  host::Beacon* beacon_;
  std::span<std::byte> space_;
  host::Doorbell* far_end_;
  host::Rangefinder rangefinder_;
  std::uint64_t position_ = 0;   // This end's own cursor,
  std::uint64_t published_ = 0;  // what the other end knows of it,
  std::uint64_t limit_ = 0;      // and how far it may go without reading the other end's again.
};

}  // namespace symmem::p2p

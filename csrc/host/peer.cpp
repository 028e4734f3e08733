#include "host/peer.hpp"

#include "core/error.hpp"

namespace symmem::host {

void Peer::unmap_idle_segments() noexcept {
  const auto idle = [](const auto& segment) { return segment.second.use_count() == 1; };
  unmapped_.fetch_add(std::erase_if(segments_, idle), std::memory_order_relaxed);
}

void Peer::trim() noexcept {
  const std::scoped_lock lock(mutex_);
  unmap_idle_segments();
}

void Peer::hold_for_child() {
  for (std::uint32_t row = 0; row < holds_.size(); ++row) {
    if (holds_[row] != 0) child_holds_.hold_for_child(row);
  }
}

void Peer::after_fork(bool in_child) noexcept {
  child_holds_.after_fork(in_child);
  mutex_.unlock();
}

Hold::Hold(Peer& peer, EndpointId self, const Location& location)
    : peer_(peer), row_(location.row) {
  const std::scoped_lock lock(peer.mutex_);
  if (const auto mapped = peer.segments_.find(location.segment_offset);
      mapped != peer.segments_.end()) {
    segment_ = mapped->second;
  } else {
    // Mapping a segment again costs a page fault for each page. So idle ones are unmapped only if
    // there are several, and the owner has given some up since the last time.
    constexpr std::size_t kSegmentsWorthKeeping = 8;
    const std::uint32_t retired = peer.holder_table_.segments_retired();
    if (peer.segments_.size() >= kSegmentsWorthKeeping &&
        std::exchange(peer.retired_, retired) != retired) {
      peer.unmap_idle_segments();
    }
    segment_ = std::make_shared<MappedBlocks>(peer.holder_table_, location.segment_offset,
                                              location.segment_size);
    peer.segments_.emplace(location.segment_offset, segment_);
  }
  base_ = segment_->base() + (location.offset - location.segment_offset);

  const std::optional<Slot> slot = peer.holder_table_.slot_of(self);
  if (row_ >= peer.holds_.size()) peer.holds_.resize(row_ + std::size_t{1});
  bool held = slot && peer.holder_table_.hold(row_, location.generation, *slot);
  // This process may have been stopped since it found its slot, and the owner have forgotten it.
  if (held && peer.holder_table_.occupant(*slot) != self) {
    peer.holder_table_.drop(row_, *slot);
    held = false;
  }
  if (!slot || !held) {
    throw Error(ErrorKind::peer_lost, "a peer gave up its tensor in the middle of the call");
  }
  slot_ = *slot;
  ++peer.holds_[row_];
}

void Hold::drop() noexcept {
  if (!segment_) return;
  const std::scoped_lock lock(peer_.mutex_);
  segment_.reset();
  if (--peer_.holds_[row_] != 0) return;
  if (peer_.fork_guard_.inherited()) return peer_.child_holds_.drop(row_);
  peer_.holder_table_.drop(row_, slot_);
  // The owner may be waiting for a signal from us, and must find out that none will come.
  peer_.holder_table_.doorbell().ring();
}

}  // namespace symmem::host

// Frames, which are Gloo's sends of any length up to a limit, and the receives that stand for them.
#pragma once

#include <memory>
#include <optional>

#include "capi/gloo_table.hpp"
#include "core/exchange.hpp"

namespace symmem::engine {

class Network;

/// The tags of a group's Gloo.
enum class Tag : std::uint8_t {
  // These are the Network's,
  probe,
  closing,
  acknowledged,
  // the NetworkExchange's,
  round,
  farewell,
  collective_data,
  // and the NetworkFabric's.
  packets,
  message_data,
};

/// A payload, between its length and a mark.
using Frame = std::shared_ptr<const std::vector<std::byte>>;
Frame frame_of(Parts payload);

/// A send or a receive that has been given to Gloo. Once it is destroyed, Gloo leaves its memory
/// alone; but see `Network::cut`.
struct Transfer {
  /// Counts a nap that began when nothing more could arrive, and says whether there have been so
  /// many that the transfer cannot be done. One may have been cut short by an earlier interrupt.
  [[nodiscard]] bool has_missed_its_end() noexcept { return ++vain_naps >= 3; }

  int peer;
  capi::Outcome outcome;
  int vain_naps = 0;
  Frame frame{};  ///< A frame's send keeps its memory, which must outlive `work`.
  std::unique_ptr<capi::GlooWork, void (*)(capi::GlooWork*) noexcept> work;
};

/// The frames that one peer sends with one tag. Receives for the next `depth` of them are always
/// posted, so a frame takes one hop, where Gloo's receive from any rank would take three.
///
/// Gloo cannot say whether a receive is done without blocking on it. So each buffer is zeroed
/// before it is posted, and a frame shows by its mark that it has arrived.
///
/// One thread at a time may use a Mailbox.
class Mailbox {
 public:
  Mailbox(Network& network, int peer, Tag tag, std::size_t depth, std::size_t capacity);

  /// Returns the oldest frame's payload, if it has arrived. It does not wait for the peer.
  [[nodiscard]] std::optional<Bytes> peek() noexcept;

  /// As `peek`, but Gloo may be about to finish with the buffer. Any thread may call this on a
  /// mailbox that is never popped, and read a payload of one byte.
  [[nodiscard]] std::optional<Bytes> glimpse() const noexcept;

  /// The receive of that frame, for a thread that would sleep until it arrives.
  [[nodiscard]] Transfer& receive() noexcept { return receives_[oldest_]; }

  /// Drops the frame that `peek` has returned.
  void pop() noexcept;

 private:
  [[nodiscard]] std::span<std::byte> buffer(std::size_t index) const noexcept {
    return {memory_.get() + (index * stride_), stride_};
  }

  Network* network_;
  Tag tag_;
  std::size_t stride_;
  std::unique_ptr<std::byte, void (*)(void*)> memory_;
  std::vector<Transfer> receives_;
  std::size_t oldest_ = 0;
};

}  // namespace symmem::engine

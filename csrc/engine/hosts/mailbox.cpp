#include "engine/hosts/mailbox.hpp"

#include <cstdlib>

#include "engine/hosts/network.hpp"

namespace symmem::engine {
namespace {

/// A length that has arrived only in part does not match its complement.
struct FrameHeader {
  std::uint32_t length;
  std::uint32_t complement;
};
constexpr std::byte kFrameMark{1};

constexpr std::size_t frame_bytes(std::size_t length) { return sizeof(FrameHeader) + length + 1; }

/// The kernel may be writing the buffer meanwhile, in a call of Gloo's thread.
[[gnu::no_sanitize("thread")]] std::optional<Bytes> payload_if_marked(Bytes buffer) noexcept {
  const auto* header = reinterpret_cast<const volatile FrameHeader*>(buffer.data());
  const std::uint32_t length = header->length;
  if (length != ~header->complement || frame_bytes(length) > buffer.size()) return std::nullopt;
  const volatile std::byte* mark = &buffer[frame_bytes(length) - 1];
  if (*mark != kFrameMark) return std::nullopt;
  return buffer.subspan(sizeof(FrameHeader), length);
}

}  // namespace

Frame frame_of(Parts payload) {
  std::uint32_t length = 0;
  for (const Bytes part : payload) length += static_cast<std::uint32_t>(part.size());
  auto frame = std::make_shared<std::vector<std::byte>>();
  frame->reserve(frame_bytes(length));
  append(*frame, bytes_of(FrameHeader{length, ~length}));
  for (const Bytes part : payload) frame->insert(frame->end(), part.begin(), part.end());
  frame->push_back(kFrameMark);
  return frame;
}

Mailbox::Mailbox(Network& network, int peer, Tag tag, std::size_t depth, std::size_t capacity)
    : network_(&network),
      tag_(tag),
      stride_(round_up(frame_bytes(capacity), sizeof(FrameHeader))),
      memory_(static_cast<std::byte*>(std::calloc(depth, stride_)), std::free) {
  if (!memory_) throw Error(ErrorKind::out_of_memory, "cannot allocate buffers for rank ", peer);
  for (std::size_t index = 0; index < depth; ++index)
    receives_.push_back(network.receive(peer, tag, buffer(index)));
}

std::optional<Bytes> Mailbox::glimpse() const noexcept {
  return payload_if_marked(buffer(oldest_));
}

std::optional<Bytes> Mailbox::peek() noexcept {
  const std::optional<Bytes> payload = glimpse();
  while (payload && network_->nap(receive()) == capi::Outcome::pending) {
  }
  return payload;
}

void Mailbox::pop() noexcept {
  const std::span used = buffer(oldest_);
  const auto length = symmem::peek<FrameHeader>(used).length;
  std::ranges::fill(used.first(frame_bytes(length)), std::byte{0});
  receive() = network_->receive(receive().peer, tag_, used);
  oldest_ = (oldest_ + 1) % receives_.size();
}

}  // namespace symmem::engine

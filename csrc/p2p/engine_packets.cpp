// The part of the Engine that reads packets from the fabric and writes them to it.
#include "p2p/engine.hpp"

namespace symmem::p2p {
namespace {

using Kind = Packet::Kind;

/// The most data in one packet. It is also the most that is moved for one peer before the others
/// have their turn.
constexpr std::size_t kLongestPayload = std::size_t{1} << 20U;

}  // namespace

/// Does what can be done without waiting, and says whether there was anything.
bool Engine::advance() {
  if (left_) return false;
  bool moved = finish_carried();
  for (int rank = 0; rank < size(); ++rank) {
    moved = read_from(rank) || moved;
    moved = write_to(rank) || moved;
  }
  return moved;
}

bool Engine::finish_carried() {
  bool any = false;
  for (; const std::optional<RequestId> request = fabric_->take_carried(); any = true)
    finish(*request);
  return any;
}

bool Engine::read_from(int rank) {
  Incoming& in = state_of(rank).in;
  std::size_t moved = 0;
  // Reads the part of the packet that starts at `offset`, and says whether that is whole.
  const auto read = [&](std::span<std::byte> part, std::size_t offset) {
    while (in.read < offset + part.size()) {
      const std::size_t count = fabric_->read(rank, part.subspan(in.read - offset));
      if (count == 0) return false;
      in.read += count;
      moved += count;
    }
    return true;
  };
  while (moved < kLongestPayload) {
    if (in.read < sizeof(Packet)) {
      if (!read(std::as_writable_bytes(std::span(&in.packet, 1)), 0)) break;
      begin_arrival(rank);
    }
    const std::size_t end = sizeof(Packet) + in.payload.size();
    std::array<std::byte, sizeof(Packet)> padding;  // NOLINT(*-member-init)
    if (!read(in.payload, sizeof(Packet)) ||
        !read(std::span(padding).first(footprint(in.payload.size()) - end), end)) {
      break;
    }
    end_arrival(rank);
    in = {};
  }
  return moved != 0;
}

/// Chooses the place for a packet's payload, once its header has arrived.
void Engine::begin_arrival(int rank) {
  Incoming& in = state_of(rank).in;
  const Packet& packet = in.packet;
  if (packet.kind == Kind::data) in.receive = packet.receive;
  if (packet.kind == Kind::eager) in.receive = posted_.pop(packet.tag, rank);
  if (in.receive && (packet.kind == Kind::data || match(*in.receive, rank, packet))) {
    in.payload = receives_.at(*in.receive).room.first(packet.length);
  } else {
    in.buffer.resize(packet.length);
    in.payload = in.buffer;
  }
}

void Engine::end_arrival(int rank) {
  PeerState& from = state_of(rank);
  const Packet& packet = from.in.packet;
  if (from.in.receive) {
    const auto receive = receives_.find(*from.in.receive);
    if (receive == receives_.end()) return;  // It was too short, and the payload is dropped.
    std::span<std::byte>& room = receive->second.room;
    room = room.subspan(packet.length);
    if (room.empty()) finish(receive->first);
    return;
  }
  switch (packet.kind) {
    case Kind::clear_to_send:
      if (fabric_->carries_data(rank)) {
        if (!stopped_) fabric_->send_data(rank, sends_.at(packet.send).unsent, packet.send);
        return;
      }
      sends_.at(packet.send).receive = packet.receive;
      from.cleared.push_back(packet.send);
      return;
    case Kind::reject: {
      const Send& send = sends_.at(packet.send);
      const Packet announced{.tag = send.tag, .nbytes = send.unsent.size()};
      return finish(packet.send, too_long(rank_, rank, announced, packet.nbytes));
    }
    case Kind::credit:
      from.unmatched -= packet.nbytes;
      return;
    default: {
      // An eager message's receive may have been posted while its payload was on the way.
      Unexpected message{rank, packet, std::move(from.in.buffer)};
      if (const std::optional<RequestId> request = posted_.pop(packet.tag, rank))
        return deliver(*request, message);
      unexpected_.push(packet.tag, rank, std::move(message));
    }
  }
}

std::array<Bytes, 3> Engine::Outgoing::rest() const noexcept {
  static constexpr std::array<std::byte, sizeof(Packet)> kPadding{};
  std::array parts{
      bytes_of(packet), payload,
      Bytes(kPadding).first(footprint(payload.size()) - sizeof(Packet) - payload.size())};
  skip(parts, written);
  return parts;
}

bool Engine::write_to(int rank) {
  if (stopped_) return false;
  PeerState& to = state_of(rank);
  std::size_t moved = 0;
  while (moved < kLongestPayload && (to.out || (to.out = next_packet(rank)))) {
    Outgoing& out = *to.out;
    const std::size_t count = fabric_->write(rank, out.rest());
    if (count == 0) break;
    moved += count;
    out.written += count;
    if (out.written < footprint(out.payload.size())) continue;
    const Kind kind = out.packet.kind;
    const RequestId request = out.packet.send;
    const bool is_last =
        kind == Kind::eager || (kind == Kind::data && sends_.at(request).unsent.empty());
    if (is_last && !fabric_->finishes_later(rank, request)) finish(request);
    to.out.reset();
  }
  return moved != 0;
}

std::optional<Engine::Outgoing> Engine::next_packet(int rank) {
  PeerState& to = state_of(rank);
  const auto take_first = [](auto& queue) {
    const auto first = queue.front();
    queue.pop_front();
    return first;
  };
  const auto carrying = [](Packet packet, Bytes payload) {
    packet.length = static_cast<std::uint32_t>(payload.size());
    return Outgoing{packet, payload};
  };
  if (!to.replies.empty()) return Outgoing{take_first(to.replies)};
  if (!to.unannounced.empty()) {
    const RequestId request = take_first(to.unannounced);
    const Send& send = sends_.at(request);
    Packet packet{.kind = Kind::ready_to_send,
                  .tag = send.tag,
                  .nbytes = send.unsent.size(),
                  .send = request};
    if (!may_go_eagerly(rank, packet.nbytes)) return Outgoing{packet};
    to.unmatched += footprint(packet.nbytes);
    packet.kind = Kind::eager;
    return carrying(packet, send.unsent);
  }
  if (to.cleared.empty()) return std::nullopt;
  const RequestId request = to.cleared.front();
  Send& send = sends_.at(request);
  const Bytes chunk = send.unsent.first(std::min(send.unsent.size(), kLongestPayload));
  send.unsent = send.unsent.subspan(chunk.size());
  if (send.unsent.empty()) to.cleared.pop_front();
  return carrying({.kind = Kind::data, .send = request, .receive = send.receive}, chunk);
}

}  // namespace symmem::p2p

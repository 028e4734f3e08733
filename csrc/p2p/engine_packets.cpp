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
    moved = pull_from(rank) || moved;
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
    case Kind::pulled:
      sends_.at(packet.send)
          .choice.record(std::chrono::nanoseconds(from.in.packet.nanoseconds()), Clock::now());
      return finish(packet.send);
    case Kind::clear_to_send:
      if (fabric_->carries_data(rank)) {
        if (!stopped_) fabric_->send_data(rank, sends_.at(packet.send).unsent, packet.send);
        return;
      }
      if (sends_.at(packet.send).choice.way.pulled) from.can_pull = false;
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

/// Has the kernel copy the next part of the oldest message that `rank` has asked this one to pull.
/// If the kernel refuses, or the sender has given up, the reply asks for the data in packets.
bool Engine::pull_from(int rank) {
  PeerState& from = state_of(rank);
  if (from.pulls.empty() || stopped_) return false;
  Pull& pull = from.pulls.front();
  const std::span<std::byte> rest = receives_.at(pull.receive).room.subspan(pull.done);
  const std::span<std::byte> part = rest.first(std::min(rest.size(), kLongestPayload));
  host::ForeignMemory source = pull.announcement.source;
  source.address += pull.done;
  const Clock::time_point start = Clock::now();
  const bool copied = source.read(part, pull.announcement.token());
  pull.took += Clock::now() - start;
  pull.done += part.size();
  if (copied && part.size() < rest.size()) return true;
  Packet reply{.kind = copied ? Kind::pulled : Kind::clear_to_send,
               .send = pull.announcement.send,
               .receive = pull.receive};
  reply.nanoseconds() = static_cast<std::uint64_t>(std::chrono::nanoseconds(pull.took).count());
  from.replies.push_back(reply);
  from.pulls.pop_front();
  return true;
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
    const std::size_t count = fabric_->write(rank, out.rest(), out.way);
    if (count == 0) break;
    moved += count;
    out.written += count;
    if (out.written < footprint(out.payload.size())) continue;
    end_write(rank, out.packet);
    to.out.reset();
  }
  return moved != 0;
}

/// Finishes the request, if any, for which this was the last packet to write.
void Engine::end_write(int rank, const Packet& packet) {
  // A pulled message is received only now, so that its send completes even if this rank exits.
  if (packet.kind == Kind::pulled) return finish(packet.receive);
  if (packet.kind != Kind::eager && packet.kind != Kind::data) return;
  const Send& send = sends_.at(packet.send);
  if (packet.kind == Kind::data && !send.unsent.empty()) return;
  if (send.choice) send.choice.record_since(send.started);
  if (!fabric_->finishes_later(rank, packet.send)) finish(packet.send);
}

std::optional<Engine::Outgoing> Engine::next_packet(int rank) {
  PeerState& to = state_of(rank);
  const auto take_first = [](auto& queue) {
    const auto first = queue.front();
    queue.pop_front();
    return first;
  };
  const auto carrying = [](Packet packet, Send& send, Bytes payload, host::Way way) {
    if (send.choice && send.started == Clock::time_point()) send.started = Clock::now();
    packet.length = static_cast<std::uint32_t>(payload.size());
    return Outgoing{packet, payload, way};
  };
  if (!to.replies.empty()) return Outgoing{take_first(to.replies)};
  if (!to.unannounced.empty()) {
    const RequestId request = take_first(to.unannounced);
    Send& send = sends_.at(request);
    send.choice = choose_way(rank, send.unsent.size());
    Packet packet{.kind = Kind::ready_to_send,
                  .tag = send.tag,
                  .nbytes = send.unsent.size(),
                  .send = request};
    if (may_go_eagerly(rank, packet.nbytes)) {
      to.unmatched += footprint(packet.nbytes);
      packet.kind = Kind::eager;
      return carrying(packet, send, send.unsent, Outgoing::eager_way(send.choice.way));
    }
    if (send.choice.way.pulled && to.can_pull) {
      packet.source = host::ForeignMemory::of(send.unsent.data(), &pull_token_);
      packet.token() = pull_token_;
    }
    return Outgoing{packet};
  }
  if (to.cleared.empty()) return std::nullopt;
  const RequestId request = to.cleared.front();
  Send& send = sends_.at(request);
  const Bytes chunk = send.unsent.first(std::min(send.unsent.size(), kLongestPayload));
  send.unsent = send.unsent.subspan(chunk.size());
  if (send.unsent.empty()) to.cleared.pop_front();
  return carrying({.kind = Kind::data, .send = request, .receive = send.receive}, send, chunk,
                  send.choice.way);
}

}  // namespace symmem::p2p

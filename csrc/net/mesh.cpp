#include "net/mesh.hpp"

#include <array>
#include <set>
#include <thread>

namespace symmem::net {
namespace {

constexpr std::size_t kLongestFarewell = 1024;

/// A rank that has done its part may exit abruptly, so that is no reason to fail a transfer until
/// nothing has moved for this many naps.
constexpr int kNapsInAStall = 10;

Error broken(std::span<const int> ranks) {
  return Error(ErrorKind::peer_lost, ranks_text(ranks),
               " exited or was killed, or gave up in the middle of a transfer");
}

}  // namespace

Mesh::Mesh(Sockets sockets) {
  for (std::unique_ptr<Socket>& socket : sockets) {
    endings_.push_back({socket ? socket->fd() : -1, POLLRDHUP, 0});
    links_.push_back({std::move(socket)});
  }
}

std::optional<bool> Mesh::Link::read_header() noexcept {
  if (header_read == sizeof header) return true;
  const auto count =
      socket->read(std::as_writable_bytes(std::span(&header, 1)).subspan(header_read));
  if (!count) return std::nullopt;
  return (header_read += *count) == sizeof header;
}

std::optional<Error> Mesh::Link::drain() {
  std::array<std::byte, std::size_t{16} << 10U> buffer;  // NOLINT(*-member-init)
  while (read_header().value_or(false)) {
    const std::span room =
        std::span(buffer).first(std::min(buffer.size(), header.length - payload_read));
    const std::size_t count = room.empty() ? 0 : socket->read(room).value_or(0);
    if (header.farewell != Header::kData) {
      if (count == 0) break;
      return Error(static_cast<ErrorKind>(header.farewell), text_of(room.first(count)));
    }
    payload_read += count;
    if (payload_read == header.length) {
      header_read = payload_read = 0;
    } else if (count == 0) {
      break;
    }
  }
  return std::nullopt;
}

bool Mesh::Link::ends_in_order() const {
  std::vector<std::byte> unread;
  append(unread, bytes_of(header).first(header_read));
  socket->peek(unread);
  Bytes rest = unread;
  for (std::size_t taken = payload_read; rest.size() >= sizeof(Header); taken = 0) {
    const auto next = take<Header>(rest);
    if (next.farewell != Header::kData)
      return static_cast<ErrorKind>(next.farewell) == ErrorKind::usage;
    rest = rest.subspan(std::min(rest.size(), next.length - taken));
  }
  return false;
}

bool Mesh::advance(const Send& send) {
  Link& link = links_[static_cast<std::size_t>(send.peer)];
  const Header header{.length = send.data.size()};
  std::array parts{bytes_of(header), send.data};
  const std::scoped_lock lock(mutex_);
  if (left_) throw Error(*left_);
  skip(parts, link.written);
  const std::optional<std::size_t> count = link.socket->write(parts);
  if (!count) throw broken({&send.peer, 1});
  link.written += *count;
  if (link.written < sizeof header + send.data.size()) return false;
  link.written = 0;
  return true;
}

bool Mesh::advance(const Receive& receive) {
  Link& link = links_[static_cast<std::size_t>(receive.peer)];
  const std::optional<bool> has_header = link.read_header();
  if (has_header == false) return false;
  if (!has_header || link.header.farewell != Header::kData) throw broken({&receive.peer, 1});
  if (receive.resized) receive.resized->resize(link.header.length);
  const std::span<std::byte> room = receive.resized ? *receive.resized : receive.room;
  if (room.size() != link.header.length) {
    throw Error(ErrorKind::peer_lost, "rank ", receive.peer, " sent ", link.header.length,
                " bytes in place of ", room.size(),
                ": do all ranks run the same version of symmem?");
  }
  if (link.payload_read < room.size()) {
    const std::optional<std::size_t> count = link.socket->read(room.subspan(link.payload_read));
    if (!count) throw broken({&receive.peer, 1});
    link.payload_read += *count;
    if (link.payload_read < room.size()) return false;
  }
  link.header_read = link.payload_read = 0;
  return true;
}

void Mesh::transfer(std::span<const Send> sends, std::span<const Receive> receives,
                    Caller& caller) {
  const auto peer_of = [&](std::size_t job) {
    return job < sends.size() ? sends[job].peer : receives[job - sends.size()].peer;
  };
  // The sends and then the receives. A job that is finished has no descriptor.
  std::vector<pollfd> jobs(sends.size() + receives.size());
  for (std::size_t job = 0; job < jobs.size(); ++job) {
    const short wanted = job < sends.size() ? POLLOUT : POLLIN;
    jobs[job] = {links_[static_cast<std::size_t>(peer_of(job))].socket->fd(),
                 static_cast<short>(wanted | POLLRDHUP), wanted};
  }
  int naps = 0;
  for (std::size_t unfinished = jobs.size();; naps = await(jobs, caller) ? 0 : naps + 1) {
    if (naps % kNapsInAStall == kNapsInAStall - 1) check_bystanders();
    for (std::size_t job = 0; job < jobs.size(); ++job) {
      if (jobs[job].revents == 0) continue;
      const bool sending = job < sends.size();
      // A peer that has left would never make room for the rest.
      if (sending && (jobs[job].revents & POLLRDHUP) != 0) throw broken(std::array{peer_of(job)});
      if (!(sending ? advance(sends[job]) : advance(receives[job - sends.size()]))) continue;
      jobs[job].fd = -1;
      --unfinished;
    }
    if (unfinished == 0) return;
    if (caller.time_left() > Seconds::zero()) continue;
    std::set<int> late;
    for (std::size_t job = 0; job < jobs.size(); ++job) {
      if (jobs[job].fd >= 0) late.insert(peer_of(job));
    }
    throw Error(ErrorKind::peer_timeout, ranks_text(std::vector(late.begin(), late.end())),
                ", or a rank that ", late.size() == 1 ? "it waits" : "they wait",
                " for, did not join within ", caller.timeout().count(), " s");
  }
}

/// Returns true when a job can go on, or false after a nap.
bool Mesh::await(std::span<pollfd> jobs, Caller& caller) {
  caller.will_block();
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < kYieldFor;) {
    if (::poll(jobs.data(), jobs.size(), 0) > 0) return true;
    std::this_thread::yield();
  }
  if (::poll(jobs.data(), jobs.size(), milliseconds_in(caller.time_left())) > 0) return true;
  caller.check_interrupt();
  const std::scoped_lock lock(mutex_);
  if (left_) throw Error(*left_);
  return false;
}

/// The rank that should tell of a failure may be busy elsewhere.
void Mesh::check_bystanders() const {
  if (!any_ended()) return;
  for (std::size_t rank = 0; rank < links_.size(); ++rank) {
    if (endings_[rank].revents != 0 && !links_[rank].ends_in_order())
      throw broken(std::array{static_cast<int>(rank)});
  }
}

bool Mesh::any_ended() const noexcept { return ::poll(endings_.data(), endings_.size(), 0) > 0; }

std::optional<Error> Mesh::diagnose() {
  static_cast<void>(any_ended());
  std::vector<int> dead;
  std::vector<int> cut_short;
  std::optional<Error> departure;
  for (std::size_t rank = 0; rank < links_.size(); ++rank) {
    Link& link = links_[rank];
    const bool in_farewell =
        link.header_read == sizeof(Header) && link.header.farewell != Header::kData;
    if (endings_[rank].revents == 0 && !in_farewell) continue;
    if (std::optional<Error> farewell = link.drain()) {
      if (farewell->kind() != ErrorKind::usage) return farewell;
      if (!departure) departure.emplace(ErrorKind::peer_lost, farewell->what());
    } else {
      (link.header_read == 0 ? dead : cut_short).push_back(static_cast<int>(rank));
    }
  }
  if (!dead.empty()) return Error(ErrorKind::peer_lost, ranks_text(dead), " exited or was killed");
  return cut_short.empty() ? departure : broken(cut_short);
}

void Mesh::leave(const Error& why) noexcept {
  const std::scoped_lock lock(mutex_);
  if (left_) return;
  left_ = why;
  const Bytes text = bytes_of_text(std::string_view(why.what()).substr(0, kLongestFarewell));
  const Header header{text.size(), static_cast<std::uint64_t>(why.kind())};
  std::vector<Parting> partings;
  for (const Link& link : links_) {
    if (!link.socket) continue;
    Parting& parting = partings.emplace_back(Parting{link.socket.get()});
    if (link.written != 0) continue;
    append(parting.bytes, bytes_of(header));
    append(parting.bytes, text);
  }
  stop_writing(std::move(partings));
}

}  // namespace symmem::net

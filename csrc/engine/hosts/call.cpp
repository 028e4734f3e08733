#include "engine/hosts/call.hpp"

namespace symmem::engine {

Concatenated::Concatenated(const Pieces& pieces, std::size_t count)
    : pieces_(pieces), starts_(count + 1) {
  for (std::size_t piece = 0; piece < count; ++piece)
    starts_[piece + 1] = starts_[piece] + pieces[piece].nbytes;
}

Bytes Concatenated::read(std::size_t at, std::size_t length, std::byte* buffer) const {
  auto piece =
      static_cast<std::size_t>(std::ranges::upper_bound(starts_, at) - starts_.begin()) - 1;
  for (std::size_t done = 0; done < length; ++piece) {
    const Operand part = pieces_[piece].slice(at + done - starts_[piece], length - done);
    if (part.plain() && part.nbytes == length) return {part.data, length};
    part.read(buffer + done);
    done += part.nbytes;
  }
  return {buffer, length};
}

CrossHostCall::CrossHostCall(const Invocation& invocation, Scratch& scratch)
    : collective(invocation.group, invocation.signature, invocation.caller),
      exchange(dynamic_cast<NetworkExchange&>(collective.exchange())),
      rank(static_cast<std::size_t>(invocation.group.rank())),
      ranks(static_cast<std::size_t>(invocation.group.size())),
      host(exchange.host_of(invocation.group.rank())),
      hosts(exchange.hosts()),
      scratch_(scratch) {}

bool CrossHostCall::fits_round(std::size_t nbytes, std::size_t senders) const noexcept {
  // Between two hosts, no record goes where it is not needed. Between more, the extra bytes should
  // be few beside the packets' own headers.
  constexpr std::size_t kSpareBytes = 512;
  return nbytes * senders <= kStripBytes && nbytes * (hosts - 2) <= kSpareBytes;
}

std::byte* CrossHostCall::reserve(std::size_t nbytes) {
  strip = collective.attempt([&] { return scratch_.reserve(kStripBytes + nbytes); });
  return strip + kStripBytes;
}

Records CrossHostCall::gather(const Concatenated& data) {
  return collective.round(data.read(0, data.nbytes(), reserve(data.nbytes())));
}

void CrossHostCall::spread(std::size_t speaker, const Operand& data, const Operand& out,
                           std::size_t at) const {
  if (ranks_on(host) == 1) return;
  const Concatenated source(data);
  for (std::size_t done = 0; done < data.nbytes; done += kStripBytes) {
    const std::size_t end = std::min(done + kStripBytes, data.nbytes);
    const Bytes own = rank == speaker ? source.read(done, end - done, strip) : Bytes();
    const Records here = exchange.gather_here(own, static_cast<int>(speaker), collective.caller());
    const std::size_t from = std::clamp(at, done, end);
    if (rank != speaker && from != end)
      out.slice(from - at, end - from).write(here[speaker - leader(host)].data() + (from - done));
  }
}

}  // namespace symmem::engine

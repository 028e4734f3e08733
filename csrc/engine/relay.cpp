#include "engine/relay.hpp"

namespace symmem::engine {
namespace {

using net::Mesh;

/// A chain takes one strip's time for each host to fill, so a small operand gets short strips.
std::size_t strip_bytes(std::size_t nbytes, std::size_t hosts) {
  constexpr std::size_t kLongest = collectives::CollectiveContext::kChunkBytes;
  return std::clamp(round_up(nbytes / hosts, 64), kLongest / 4, kLongest);
}

}  // namespace

net::NetworkExchange& network_of(Collective& collective) {
  return dynamic_cast<net::NetworkExchange&>(collective.exchange());
}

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

Relay::Relay(Collective& collective, std::size_t nbytes)
    : caller_(collective.caller()),
      network_(network_of(collective)),
      rank_(collective.group().rank()),
      ranks_(static_cast<std::size_t>(collective.group().size())),
      host_(network_.host_of(rank_)),
      strip_(strip_bytes(nbytes, network_.hosts())),
      packed_(strip_),
      accumulators_(2 * strip_) {
  caller_.will_block();
}

void Relay::after_strip() {
  constexpr std::size_t kStripsBetweenChecks = 256;
  if (++strips_ % kStripsBetweenChecks == 0) caller_.check_interrupt();
}

void Relay::reduce(const Concatenated& input, std::size_t at, const Operand& out,
                   collectives::PartialReducer reducer) {
  const bool leading = rank_ == network_.leader(host_);
  const bool last = rank_ == end_of_chain();
  std::vector<const std::byte*> inputs;
  for (std::size_t done = 0; done < out.nbytes; done += strip_, after_strip()) {
    const std::size_t length = std::min(strip_, out.nbytes - done);
    const Bytes own = input.read(at + done, length, packed_.data());
    const Records here =
        network_.gather_here(leading ? Bytes() : own, network_.leader(host_), caller_);
    if (!leading) continue;
    inputs.assign(1, own.data());
    for (const Bytes theirs : here.subspan(1)) inputs.push_back(theirs.data());

    const std::span partial(accumulators_.data(), length * reducer.widening);
    collectives::Fold fold{nullptr, inputs, length, 0, partial.data()};
    if (host_ != 0) {
      network_.transfer({}, std::array{Mesh::Receive{network_.leader(host_ - 1), partial}},
                        caller_);
      fold.partial = partial.data();
    }
    if (last) {
      const Operand result = out.slice(done, length);
      fold.total_inputs = ranks_;
      fold.out = result.plain() ? result.data : packed_.data();
      reducer.run(fold);
      result.write(fold.out);
    } else {
      reducer.run(fold);
      network_.transfer(std::array{Mesh::Send{network_.leader(host_ + 1), partial}}, {}, caller_);
    }
  }
}

void Relay::broadcast(const Operand& tensor, int root) {
  const std::size_t hosts = network_.hosts();
  const std::size_t top = network_.host_of(root);
  // Hosts are numbered from the root's. One rank of each sends and receives for it.
  const std::size_t place = (host_ + hosts - top) % hosts;
  const auto speaker = [&](std::size_t of) {
    return of == 0 ? root : network_.leader((top + of) % hosts);
  };
  // A chain uses each host's link once, but is slow to fill.
  const std::size_t children = tensor.nbytes >= hosts * strip_ * 2 ? 1 : 2;
  const auto ours = static_cast<std::size_t>(speaker(place) - network_.leader(host_));

  std::vector<Mesh::Send> sends;
  for (std::size_t done = 0; done < tensor.nbytes; done += strip_, after_strip()) {
    const Operand slice = tensor.slice(done, strip_);
    if (rank_ != speaker(place)) {
      slice.write(network_.gather_here({}, speaker(place), caller_)[ours].data());
      continue;
    }
    const std::span strip(slice.plain() ? slice.data : packed_.data(), slice.nbytes);
    if (place == 0) {
      slice.read(strip.data());
    } else {
      network_.transfer({}, std::array{Mesh::Receive{speaker((place - 1) / children), strip}},
                        caller_);
      slice.write(strip.data());
    }
    sends.clear();
    for (std::size_t child = (children * place) + 1; child < hosts && sends.size() < children;
         ++child)
      sends.push_back({speaker(child), strip});
    network_.transfer(sends, {}, caller_);
    network_.gather_here(strip, rank_, caller_);
  }
}

}  // namespace symmem::engine

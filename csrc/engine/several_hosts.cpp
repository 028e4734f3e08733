#include "engine/several_hosts.hpp"

#include <numeric>

namespace symmem::engine {
namespace {

constexpr std::size_t kBufferBytes = std::size_t{4} << 20U;

/// One call: the round in which the ranks agree on it, and then its steps over the network.
class Agreed {
 public:
  Agreed(const Invocation& call, Network& network)
      : call_(call), network_(network), collective_(call.group, call.signature, call.caller) {}

  [[nodiscard]] Collective& collective() noexcept { return collective_; }
  [[nodiscard]] std::size_t rank() const noexcept {
    return static_cast<std::size_t>(call_.group.rank());
  }
  [[nodiscard]] std::size_t size() const noexcept {
    return static_cast<std::size_t>(call_.group.size());
  }

  /// Allocates, and then runs a round, so that a rank without the memory makes all raise.
  std::shared_ptr<std::byte> agree_with_buffer(std::size_t nbytes) {
    auto buffer = collective_.attempt([&] { return network_.allocate(nbytes); });
    collective_.round();
    return buffer;
  }

  /// Calls `step(at, width, buffer)` for each strip of `rows` pieces, the longest of which has
  /// `longest` bytes. The buffer has `width` bytes for each row.
  template <class Step>
  void in_strips(std::size_t longest, std::size_t rows, const Step& step) {
    const std::size_t most = std::max<std::size_t>(kBufferBytes / rows / 64 * 64, 64);
    const auto buffer = agree_with_buffer(rows * std::min(longest, most));
    for (std::size_t at = 0; at < longest; at += most) {
      const std::size_t width = std::min(most, longest - at);
      collective_.or_poison([&] { step(at, width, Network::Buffer(buffer.get(), rows * width)); });
    }
  }

 private:
  const Invocation& call_;
  Network& network_;
  Collective collective_;
};

/// Fills `row` from the slice, and with zeros where that is short.
void read_padded(const Operand& slice, std::span<std::byte> row) {
  slice.read(row.data());
  std::ranges::fill(row.subspan(slice.nbytes), std::byte{0});
}

}  // namespace

void SeveralHosts::check(const Combiner& combiner) const {
  using enum ElementType::Kind;
  const ElementType& type = *combiner.type;
  const bool integer = type.kind == signed_integer || type.kind == unsigned_integer;
  if ((integer && combiner.reduction == collectives::Reduction::avg) ||
      (type.kind == unsigned_integer && type.itemsize > 1) ||
      (type.kind == complex && type.itemsize < 8)) {
    throw Error(ErrorKind::invalid_argument, name_of(combiner.reduction), " is not available for ",
                type.name, " in a group on several hosts");
  }
}

void SeveralHosts::all_reduce(const Invocation& call, const Operand& tensor,
                              const Combiner& combiner) {
  const bool wanted = call.signature.root.value_or(call.group.rank()) == call.group.rank();
  Agreed(call, *network_)
      .in_strips(tensor.nbytes, 1, [&](auto at, auto width, Network::Buffer buffer) {
        tensor.slice(at, width).read(buffer.data());
        network_->all_reduce(buffer, combiner, call.caller);
        if (wanted) tensor.slice(at, width).write(buffer.data());
      });
}

void SeveralHosts::reduce_scatter(const Invocation& call, const Operand& out, const Pieces& inputs,
                                  const Combiner& combiner) {
  Agreed agreed(call, *network_);
  agreed.in_strips(inputs.longest(), agreed.size(), [&](auto at, auto width, Network::Buffer rows) {
    for (std::size_t rank = 0; rank < agreed.size(); ++rank) {
      read_padded(inputs[rank].slice(at, width), rows.subspan(rank * width, width));
    }
    network_->all_reduce(rows, combiner, call.caller);
    out.slice(at, width).write(&rows[agreed.rank() * width]);
  });
}

void SeveralHosts::broadcast(const Invocation& call, const Operand& tensor, std::size_t root) {
  Agreed agreed(call, *network_);
  agreed.in_strips(tensor.nbytes, 1, [&](auto at, auto width, Network::Buffer buffer) {
    if (agreed.rank() == root) tensor.slice(at, width).read(buffer.data());
    network_->broadcast(buffer, root, call.caller);
    if (agreed.rank() != root) tensor.slice(at, width).write(buffer.data());
  });
}

void SeveralHosts::all_gather(const Invocation& call, const Pieces& outputs,
                              const Operand& tensor) {
  Agreed agreed(call, *network_);
  agreed.in_strips(
      outputs.longest(), agreed.size(), [&](auto at, auto width, Network::Buffer rows) {
        read_padded(tensor.slice(at, width), rows.subspan(agreed.rank() * width, width));
        network_->all_gather(rows, call.caller);
        for (std::size_t rank = 0; rank < agreed.size(); ++rank)
          outputs[rank].slice(at, width).write(&rows[rank * width]);
      });
}

// A round's records go to every rank, so the sizes, of which each rank has one for every other, go
// through the network instead. A second round then says whether all found them right.
void SeveralHosts::alltoallv(const Invocation& call, const Pieces& outputs, const Pieces& inputs) {
  Agreed agreed(call, *network_);
  const std::size_t ranks = agreed.size();
  std::vector<std::size_t> sent(ranks);
  std::vector<std::size_t> wanted(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    sent[rank] = inputs[rank].nbytes;
    wanted[rank] = outputs[rank].nbytes;
  }
  const std::size_t sizes = ranks * sizeof(std::size_t);
  const std::size_t all_sent = std::reduce(sent.begin(), sent.end());
  const std::size_t all_wanted = std::reduce(wanted.begin(), wanted.end());
  // Two allocations, because malloc gives a block of 32 MiB or more new pages every time.
  const auto received = agreed.collective().attempt([&] { return network_->allocate(all_wanted); });
  const auto buffer = agreed.agree_with_buffer((2 * sizes) + all_sent);

  agreed.collective().or_poison([&] {
    const std::vector<std::size_t> one_each(ranks, sizeof(std::size_t));
    std::memcpy(buffer.get() + sizes, sent.data(), sizes);
    network_->all_to_all({buffer.get(), sizes}, {buffer.get() + sizes, sizes}, one_each, one_each,
                         call.caller);
  });
  std::vector<std::size_t> incoming(ranks);
  std::memcpy(incoming.data(), buffer.get(), sizes);
  if (const auto [theirs, ours] = std::ranges::mismatch(incoming, wanted); ours != wanted.end()) {
    const auto sender = static_cast<std::size_t>(ours - wanted.begin());
    agreed.collective().refuse(Error(
        ErrorKind::asymmetry, collectives::mismatch_text(sender, *theirs, agreed.rank(), *ours)));
  }
  agreed.collective().round();

  const Network::Buffer input(buffer.get() + (2 * sizes), all_sent);
  const Network::Buffer out(received.get(), all_wanted);
  for (std::size_t rank = 0, at = 0; rank < ranks; at += sent[rank++])
    inputs[rank].read(input.data() + at);
  agreed.collective().or_poison(
      [&] { network_->all_to_all(out, input, wanted, sent, call.caller); });
  for (std::size_t rank = 0, at = 0; rank < ranks; at += wanted[rank++])
    outputs[rank].write(out.data() + at);
}

}  // namespace symmem::engine

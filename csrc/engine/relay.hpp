// Passes a large operand from host to host, a strip at a time, so that all hosts work at once.
#pragma once

#include "engine/transport.hpp"
#include "net/exchange.hpp"

namespace symmem::engine {

/// Several operands, read as if they lay end to end.
class Concatenated {
 public:
  Concatenated(const Pieces& pieces, std::size_t count);
  explicit Concatenated(const Operand& only) : Concatenated(Pieces(only, 1), 1) {}

  [[nodiscard]] std::size_t nbytes() const noexcept { return starts_.back(); }

  /// Where a piece begins. The end of the last is the start of one more.
  [[nodiscard]] std::size_t start(std::size_t piece) const noexcept { return starts_[piece]; }

  /// Returns the range in place if it is plain memory, and otherwise copies it to `buffer`.
  Bytes read(std::size_t at, std::size_t length, std::byte* buffer) const;

 private:
  Pieces pieces_;
  std::vector<std::size_t> starts_;
};

/// The steps of one call that follow its round. All ranks take every step, with the same sizes.
class Relay {
 public:
  /// Allocates the buffers for operands of up to `nbytes`, and throws if it cannot.
  Relay(Collective& collective, std::size_t nbytes);

  /// The rank at which reductions end: the last host's leader.
  [[nodiscard]] int end_of_chain() const noexcept { return network_.leader(network_.hosts() - 1); }

  /// Reduces `out.nbytes` of every rank's `input`, from `at`. Each host's leader adds its ranks to
  /// the accumulators of the hosts before it. Only `end_of_chain()` writes, or even has, `out`.
  void reduce(const Concatenated& input, std::size_t at, const Operand& out,
              collectives::PartialReducer reducer);

  /// Sends the root's `tensor` down a tree of the hosts.
  void broadcast(const Operand& tensor, int root);

 private:
  /// Checks for Ctrl-C now and then, even if no step ever has to sleep.
  void after_strip();

  Caller& caller_;
  net::NetworkExchange& network_;
  const int rank_;
  const std::size_t ranks_;
  const std::size_t host_;
  const std::size_t strip_;
  const PrivateCopy packed_;        // A strip of an operand that is not plain.
  const PrivateCopy accumulators_;  // They are wide enough for a strip of any dtype.
  std::size_t strips_ = 0;
};

net::NetworkExchange& network_of(Collective& collective);

}  // namespace symmem::engine

// The steps from which the collectives across hosts are made.
#pragma once

#include "engine/hosts/exchange.hpp"
#include "engine/hosts/scratch.hpp"
#include "engine/transport.hpp"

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

/// This rank's part in one collective among several hosts.
struct CrossHostCall {
  using Send = NetworkExchange::Send;
  using Receive = NetworkExchange::Receive;

  /// The most that a rank gives to one round of its host.
  static constexpr std::size_t kStripBytes = collectives::CollectiveContext::kChunkBytes;

  CrossHostCall(const Invocation& invocation, Scratch& scratch);

  [[nodiscard]] std::size_t leader(std::size_t of) const noexcept {
    return static_cast<std::size_t>(exchange.leader(of));
  }
  [[nodiscard]] std::size_t ranks_on(std::size_t of) const noexcept {
    return leader(of + 1) - leader(of);
  }
  [[nodiscard]] bool is_leader() const noexcept { return rank == leader(host); }

  /// Whether `nbytes` of each of `senders` ranks should travel in the round that compares the
  /// calls. That saves two hops, but a round takes every record to every host.
  [[nodiscard]] bool fits_round(std::size_t nbytes, std::size_t senders) const noexcept;

  /// A round whose record is the whole of `data`.
  Records gather(const Concatenated& data);

  /// Returns a buffer, and sets `strip`. Call it once, before the round, so that a rank without the
  /// memory makes all raise.
  [[nodiscard]] std::byte* reserve(std::size_t nbytes);

  template <class Steps>
  void after_round(const Steps& steps) {
    collective.round();
    collective.or_poison(steps);
  }

  void transfer(std::span<const Send> sends, std::span<const Receive> receives) const {
    if (!sends.empty() || !receives.empty())
      exchange.transfer(sends, receives, collective.caller());
  }

  /// Gives this host's other ranks the `speaker`'s `data`, of which they know only the size. Each
  /// keeps the part from `at`, in `out`.
  void spread(std::size_t speaker, const Operand& data, const Operand& out,
              std::size_t at = 0) const;

  Collective collective;
  NetworkExchange& exchange;
  const std::size_t rank;
  const std::size_t ranks;
  const std::size_t host;
  const std::size_t hosts;
  std::byte* strip = nullptr;  ///< A buffer for one strip of an operand that is not plain.

 private:
  Scratch& scratch_;
};

}  // namespace symmem::engine

// The Transport of a group that spans hosts.
#pragma once

#include "engine/hosts/network.hpp"
#include "engine/hosts/scratch.hpp"
#include "engine/transport.hpp"

namespace symmem::engine {

/// The group's exchange must be a NetworkExchange over `network`. Every call opens with a round
/// that compares the ranks' signatures, and a small call's data travels in that round.
class SeveralHosts final : public Transport {
 public:
  explicit SeveralHosts(std::weak_ptr<Network> network) noexcept : network_(std::move(network)) {}

  // reductions.cpp
  void all_reduce(const Invocation& invocation, const Operand& tensor,
                  const Combiner& combiner) override;
  void reduce_scatter(const Invocation& invocation, const Operand& out, const Pieces& inputs,
                      const Combiner& combiner) override;

  // movements.cpp
  void broadcast(const Invocation& invocation, const Operand& tensor, std::size_t root) override;
  void all_gather(const Invocation& invocation, const Pieces& outputs,
                  const Operand& tensor) override;
  void alltoallv(const Invocation& invocation, const Pieces& outputs,
                 const Pieces& inputs) override;

  void prepare_to_abort() noexcept override {
    if (const std::shared_ptr<Network> network = network_.lock()) network->hurry();
  }

 private:
  const std::weak_ptr<Network> network_;
  Scratch scratch_;
};

}  // namespace symmem::engine

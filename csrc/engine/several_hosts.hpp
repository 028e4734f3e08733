// The Transport of a group that spans hosts.
#pragma once

#include "engine/transport.hpp"

namespace symmem::engine {

/// The group's exchange must be a net::NetworkExchange. Every call opens with a round that compares
/// the ranks' signatures, and a small call's data travels in that round. Elements are combined in
/// rank order, so the results are those of one host, to the bit.
class SeveralHosts final : public Transport {
 public:
  void all_reduce(const Invocation& invocation, const Operand& tensor,
                  const Combiner& combiner) override;
  void reduce_scatter(const Invocation& invocation, const Operand& out, const Pieces& inputs,
                      const Combiner& combiner) override;
  void broadcast(const Invocation& invocation, const Operand& tensor, std::size_t root) override;
  void all_gather(const Invocation& invocation, const Pieces& outputs,
                  const Operand& tensor) override;
  void alltoallv(const Invocation& invocation, const Pieces& outputs,
                 const Pieces& inputs) override;
};

}  // namespace symmem::engine

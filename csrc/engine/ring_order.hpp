// A transport for emulation, whose reduce-scatter gives the bits that NCCL's ring would. Programs
// for GPUs compare their own kernels with NCCL's result, and some copy its order to be exact.
#pragma once

#include <optional>

#include "engine/transport.hpp"

namespace symmem::engine {

class RingOrder final : public OneHost {
 public:
  /// A piece starts at the rank after its owner, and is rounded at each rank on its way round.
  void reduce_scatter(const Invocation& call, const Operand& out, const Pieces& inputs,
                      const Combiner& combiner) override {
    if (combiner.reduction == collectives::Reduction::avg || call.group.size() <= 2)
      return OneHost::reduce_scatter(call, out, inputs, combiner);
    const auto ranks = static_cast<std::size_t>(call.group.size());
    std::optional<PrivateCopy> received;
    try {
      received.emplace(ranks * out.nbytes);
    } catch (const Error& error) {
      Collective(call.group, call.signature, call.caller).refuse(error);
    }
    const Pieces pieces(received->operand(), ranks);
    alltoallv(call, pieces, inputs);
    const std::size_t first = static_cast<std::size_t>(call.group.rank()) + 1;
    std::byte* const total = pieces[first % ranks].data;
    for (std::size_t step = 1; step < ranks; ++step) {
      const std::array<const std::byte*, 2> pair{total, pieces[(first + step) % ranks].data};
      combiner.reducer({&total, 1}, pair, out.nbytes);
    }
    out.write(total);
  }
};

}  // namespace symmem::engine

// The few collectives from which every operation is made, on one host or across several.
#pragma once

#include "collectives/collectives.hpp"
#include "engine/reduction.hpp"

namespace symmem::engine {

using collectives::Invocation;
using collectives::Operand;
using collectives::Pieces;

/// Each method works as its namesake in collectives/collectives.hpp does: it compares the ranks'
/// signatures before it writes anything, and it raises on all ranks or on none.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual void all_reduce(const Invocation& call, const Operand& tensor,
                          const Combiner& combiner) = 0;
  virtual void reduce_scatter(const Invocation& call, const Operand& out, const Pieces& inputs,
                              const Combiner& combiner) = 0;
  virtual void broadcast(const Invocation& call, const Operand& tensor, std::size_t root) = 0;
  virtual void all_gather(const Invocation& call, const Pieces& outputs, const Operand& tensor) = 0;
  virtual void alltoallv(const Invocation& call, const Pieces& outputs, const Pieces& inputs) = 0;
  virtual void all_to_all(const Invocation& call, const Pieces& outputs, const Pieces& inputs) {
    alltoallv(call, outputs, inputs);
  }

  /// Says that the group is about to be aborted, and so should hardly wait for stalled peers.
  virtual void prepare_to_abort() noexcept {}
};

/// The transport of a group whose exchange is shared memory.
class OneHost : public Transport {
 public:
  void all_reduce(const Invocation& call, const Operand& tensor,
                  const Combiner& combiner) override {
    collectives::all_reduce(call, tensor, combiner.reducer);
  }
  void reduce_scatter(const Invocation& call, const Operand& out, const Pieces& inputs,
                      const Combiner& combiner) override {
    collectives::reduce_scatter(call, out, inputs, combiner.reducer);
  }
  void broadcast(const Invocation& call, const Operand& tensor, std::size_t root) override {
    collectives::broadcast(call, tensor, root);
  }
  void all_gather(const Invocation& call, const Pieces& outputs, const Operand& tensor) override {
    collectives::all_gather(call, outputs, tensor);
  }
  void alltoallv(const Invocation& call, const Pieces& outputs, const Pieces& inputs) override {
    collectives::alltoallv(call, outputs, inputs);
  }
  void all_to_all(const Invocation& call, const Pieces& outputs, const Pieces& inputs) override {
    collectives::all_to_all(call, outputs, inputs);
  }
};

}  // namespace symmem::engine

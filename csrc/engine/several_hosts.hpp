// The Transport of a group that spans hosts.
#pragma once

#include "engine/transport.hpp"

namespace symmem::engine {

/// What carries data between the hosts, once the ranks have agreed on the call. A failure on one
/// rank must reach all. It may go on using a buffer after a failure, so it is given none of the
/// user's.
class Network {
 public:
  using Buffer = std::span<std::byte>;

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  /// Each Buffer of a call lies in memory from here, which the caller keeps.
  virtual std::shared_ptr<std::byte> allocate(std::size_t nbytes) = 0;

  virtual void all_reduce(Buffer data, const Combiner& combiner, Caller& caller) = 0;
  virtual void broadcast(Buffer data, std::size_t root, Caller& caller) = 0;

  /// `rows` has an equal part for each rank. This rank's is filled in, and it receives the others.
  virtual void all_gather(Buffer rows, Caller& caller) = 0;

  /// Each buffer has the ranks' pieces end to end, of the given sizes.
  virtual void all_to_all(Buffer out, Buffer input, const std::vector<std::size_t>& out_sizes,
                          const std::vector<std::size_t>& input_sizes, Caller& caller) = 0;
};

/// A Network answers ranks that disagree with a hang or an abort, so every call opens with a round
/// of the group. The data then passes through buffers of bounded size.
class SeveralHosts final : public Transport {
 public:
  explicit SeveralHosts(std::unique_ptr<Network> network) noexcept : network_(std::move(network)) {}

  void check(const Combiner& combiner) const override;
  void all_reduce(const Invocation& call, const Operand& tensor, const Combiner& combiner) override;
  void reduce_scatter(const Invocation& call, const Operand& out, const Pieces& inputs,
                      const Combiner& combiner) override;
  void broadcast(const Invocation& call, const Operand& tensor, std::size_t root) override;
  void all_gather(const Invocation& call, const Pieces& outputs, const Operand& tensor) override;
  void alltoallv(const Invocation& call, const Pieces& outputs, const Pieces& inputs) override;

 private:
  const std::unique_ptr<Network> network_;
};

}  // namespace symmem::engine

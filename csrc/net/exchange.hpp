// The Exchange of a group that spans hosts.
#pragma once

#include "net/mesh.hpp"

namespace symmem::net {

/// A host is a run of consecutive ranks that share memory, and its first rank is its leader. In a
/// round, each host gathers its records, the leaders swap them, and each passes them on to its
/// host.
///
/// No protocol can make a round over a network complete for all ranks or for none. A rank that
/// comes after a peer has given up does fail. If the two happen at the same moment, some ranks
/// complete the round, and fail in the next.
class NetworkExchange final : public Exchange {
 public:
  /// `leaders` is in ascending order. `here` is the exchange of this rank's host.
  NetworkExchange(std::vector<int> leaders, std::shared_ptr<Exchange> here, Sockets sockets);

  Records all_gather(Parts record, Caller& caller) override;
  void abandon(ErrorKind why) noexcept override;

  [[nodiscard]] std::size_t hosts() const noexcept { return leaders_.size(); }
  [[nodiscard]] int leader(std::size_t host) const noexcept { return leaders_[host]; }
  [[nodiscard]] std::size_t host_of(int rank) const noexcept;

  /// For moving data once a round has shown that the ranks agree: a round of this host alone, and
  /// a transfer between any ranks. Each ends the group if it fails. The `speaker` is the rank of
  /// this host that may be held up by other hosts.
  Records gather_here(Bytes record, int speaker, Caller& caller);
  void transfer(std::span<const Mesh::Send> sends, std::span<const Mesh::Receive> receives,
                Caller& caller);

 private:
  template <class Step>
  auto or_leave(const Step& step);
  void swap_with_leaders(Records ours, Caller& caller);

  const int rank_;
  const std::vector<int> leaders_;
  const std::shared_ptr<Exchange> here_;
  Mesh mesh_;
  std::vector<std::vector<std::byte>>
      blocks_;  // A leader's: each host's records, with their lengths.
  std::vector<Bytes> records_;
};

}  // namespace symmem::net

// The Exchange of a group that spans hosts.
#pragma once

#include "engine/hosts/network.hpp"

namespace symmem::engine {

/// A host is a run of consecutive ranks that share memory, and its first rank is its leader. In a
/// round, each host gathers its records, the leaders swap them in one hop, and each passes them on
/// to its host.
///
/// A rank that stops, for whatever reason, sends every peer a farewell that gives the reason. So a
/// failure spreads with its first cause, and a connection that breaks without one means a death.
///
/// No protocol can make a round over a network complete for all ranks or for none. A rank that
/// comes after a peer has given up does fail. If the two happen at the same moment, some ranks
/// complete the round, and fail in the next.
class NetworkExchange final : public Exchange {
 public:
  struct Send {
    int peer;
    Bytes data;
  };

  struct Receive {
    int peer;
    std::span<std::byte> room;
  };

  /// `leaders` is in ascending order. `here` is the exchange of this rank's host.
  NetworkExchange(std::vector<int> leaders, std::shared_ptr<Exchange> here,
                  std::shared_ptr<Network> network);

  Records all_gather(Parts record, Caller& caller) override;
  void abandon(ErrorKind why) noexcept override;

  [[nodiscard]] const std::shared_ptr<Network>& network() const noexcept { return network_; }
  [[nodiscard]] std::size_t hosts() const noexcept { return leaders_.size(); }
  [[nodiscard]] std::size_t host_of(int rank) const noexcept;

  /// The ranks of a host end at the leader of the next, which exists for the last host too.
  [[nodiscard]] int leader(std::size_t host) const noexcept {
    return host < hosts() ? leaders_[host] : network_->size();
  }

  /// For moving data once a round has shown that the ranks agree: a round of this host alone, and
  /// transfers between any ranks, all at once. Each ends the group if it fails. The `speaker` is
  /// the rank of this host that may be held up by other hosts. The transfers between two ranks must
  /// be listed in one order by both. `meanwhile` runs once they have been posted.
  Records gather_here(Bytes record, int speaker, Caller& caller);
  void transfer(std::span<const Send> sends, std::span<const Receive> receives, Caller& caller,
                const std::function<void()>& meanwhile = {});

 private:
  class LossWatch;
  struct Posted;

  /// How many transfers of data a rank has ever posted with one peer. The n-th send of one rank
  /// matches the n-th receive of the other, and a farewell has its sender's final counts.
  struct Counts {
    std::uint64_t sends = 0;
    std::uint64_t receives = 0;
  };

  struct Farewell {
    Counts counts;
    Error why;  ///< The kind `usage` means an orderly departure.
  };

  template <class Step>
  auto or_leave(Caller& caller, const Step& step);
  void leave(const Error& why) noexcept;
  void swap_with_leaders(Records ours, Caller& caller);
  void await_frames(std::span<Transfer> sends, Caller& caller);
  void await(Posted& posted, Caller& caller, std::optional<Clock::time_point>& death_seen);
  void settle(std::span<Posted> posted) noexcept;
  void check_others(Caller& caller, std::optional<Clock::time_point>& death_seen);
  void check_interrupt_now_and_then(Caller& caller);

  [[nodiscard]] std::optional<Farewell> farewell_of(int peer);
  [[nodiscard]] bool has_ended(int peer);
  [[nodiscard]] bool any_ended();
  [[nodiscard]] bool is_unmatched(const Posted& posted);
  [[nodiscard]] std::optional<Error> diagnose();

  const std::shared_ptr<Network> network_;
  const int rank_;
  const std::vector<int> leaders_;
  const std::shared_ptr<Exchange> here_;
  const std::size_t longest_frame_;
  std::vector<Mailbox*> farewells_;  // By rank, with null in this rank's place.
  std::vector<Mailbox*> rounds_;     // A leader's, by host, with null in its own host's place.
  std::vector<std::vector<std::byte>> blocks_;  // A leader's: each host's records, with lengths.
  std::vector<Bytes> records_;
  Clock::time_point interrupt_checked_{};

  std::mutex mutex_;  // Guards the rest, since any thread may abandon the exchange.
  std::vector<Counts> counts_;
  std::optional<Error> left_;
};

}  // namespace symmem::engine

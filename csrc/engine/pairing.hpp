// The ranks' agreement on which of their waiting calls belong together.
#pragma once

#include "core/collective.hpp"
#include "engine/order.hpp"

namespace symmem::engine {

/// One rank's part in an agreement. It copies what it needs, so the CallOrder may change meanwhile.
class PairingProposal {
 public:
  /// Whether the thread of this name uses the group, or has a call waiting. It may run Python.
  using ThreadTest = std::function<bool(const std::string&)>;

  /// `late` says that this rank has been trying to agree for longer than its timeout.
  PairingProposal(const Candidates& candidates, bool late, ThreadTest is_active);

  /// This is collective. It returns the call that runs next; or null on all ranks, which must then
  /// propose again. Throws `asymmetry` on all ranks if their calls cannot be paired for certain.
  ///
  ///  1. If no callback can still make an earlier call, each rank's first in program order is
  ///     taken, whatever its label. So one rank may make in a callback a call that another makes
  ///     outside.
  ///  2. Otherwise the oldest call is taken whose label all ranks have. So a callback that is slow,
  ///     or waits for a later call, holds up nothing.
  [[nodiscard]] std::shared_ptr<QueuedCall> agree(Caller& caller) const;

 private:
  struct Header;
  struct Record;

  void check_threads(Collective& collective, std::span<const Record> records, bool by_label) const;

  const Candidates& candidates_;
  const ThreadTest is_active_;
  const std::string name_;
  const std::shared_ptr<Group> group_;
  std::vector<std::uint64_t> labels_;
  std::vector<std::byte> record_;
};

}  // namespace symmem::engine

// Signals and barriers over the signal pads of one host allocation.
#pragma once

#include "core/heap.hpp"
#include "host/backend.hpp"

namespace symmem::signals {

/// An object serves one call, whose caller has checked that its ranks are in the group.
class HostSignals {
 public:
  HostSignals(const Lease& lease, const Rendezvous& rendezvous, std::int64_t channel,
              Caller& caller);

  void put(std::size_t receiver);
  void wait(std::size_t sender);

  /// These wait until `put` or `wait` would not block, and return the word that it would change.
  const std::uint32_t* await_put(std::size_t receiver);
  const std::uint32_t* await_wait(std::size_t sender);

  /// A barrier is a collective, so its failure poisons the group, unless a release caused it.
  void barrier();

 private:
  [[nodiscard]] std::uint32_t* word(std::size_t receiver, std::size_t sender) const noexcept;

  template <class Attempt>
  void retry_until(const char* call, std::size_t peer, const Attempt& attempt);
  void send(const char* call, std::size_t receiver);
  void receive(const char* call, std::size_t sender);

  const Lease& lease_;
  const Rendezvous& rendezvous_;
  const host::HostMapping& mapping_;
  const std::shared_ptr<Group> group_;
  const std::size_t rank_;
  const std::size_t channel_;
  Caller& caller_;
  bool in_barrier_ = false;
};

}  // namespace symmem::signals

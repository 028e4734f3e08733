// Messages between the ranks of a group on one host.
#pragma once

#include "core/heap.hpp"
#include "engine/messages.hpp"
#include "host/endpoint.hpp"

namespace symmem::engine {

class SharedMessages final : public Messages {
 public:
  /// Until it is closed, this rank's share of `file` shows as internal in `accountant`.
  SharedMessages(host::LocalRanks ranks, const host::SharedFile& file, Heap& accountant);
  SharedMessages(const SharedMessages&) = delete;
  SharedMessages& operator=(const SharedMessages&) = delete;
  ~SharedMessages() override;

  /// The file is unmapped when it returns, unless another thread is slow to leave the engine.
  void close(const Error& why) override;
  void close_after_sends(const Error& why) override { linger(why); }

 private:
  void start(Id id, const Message& message) override;
  bool advance(Message& message, Caller& caller) override;
  void serve(Caller& caller) override;
  void withdraw(Id id, const Error& why) override;

  /// Null once it is closed.
  std::shared_ptr<p2p::Engine> open();
  void collect(p2p::Engine& engine);

  Heap& accountant_;
  const std::ptrdiff_t workspace_;
  std::mutex mutex_;  // Guards the rest.
  std::shared_ptr<host::Endpoint> endpoint_;
  std::shared_ptr<p2p::Engine> engine_;
  std::optional<Error> closed_;
};

}  // namespace symmem::engine

// Makes Requests of sends and receives: it packs strided tensors, keeps deadlines, and ends them.
#pragma once

#include <unordered_map>

#include "engine/request.hpp"
#include "p2p/engine.hpp"

namespace symmem::engine {

/// A send or a receive of the request's one tensor. Its deadline is set when it is first awaited
/// with no other limit, since a receive may stand for a whole job, as when it waits for a signal to
/// stop.
class Message final : public Request {
 public:
  using Request::Request;
  [[nodiscard]] std::string name() const override;

  bool sending = false;
  int peer = p2p::kAnyRank;
  std::int64_t tag = 0;

  // Messages sets these when the message is posted.
  p2p::Engine::RequestId id = 0;
  std::span<std::byte> buffer{};      ///< The memory that travels.
  std::optional<PrivateCopy> copy{};  ///< The buffer, if the tensor is not plain.

  void start_clock() noexcept {
    Clock::time_point unset{};
    awaited_.compare_exchange_strong(unset, Clock::now(), std::memory_order_relaxed);
  }

  [[nodiscard]] Seconds time_left(Clock::time_point now) const noexcept {
    const Clock::time_point awaited = awaited_.load(std::memory_order_relaxed);
    return awaited == Clock::time_point() ? timeout() : timeout() - Seconds(now - awaited);
  }

 private:
  std::atomic<Clock::time_point> awaited_{};  // Relaxed: it guards nothing.
};

/// The messages of one group. A background thread, which lives while any are pending, moves them
/// along and enforces their deadlines. Thread-safe.
class Messages final : public Driver, public std::enable_shared_from_this<Messages> {
 public:
  explicit Messages(std::unique_ptr<p2p::Fabric> fabric);
  Messages(const Messages&) = delete;
  Messages& operator=(const Messages&) = delete;
  ~Messages() override;

  /// Sends a small message with no Request, if all of it can go now. Otherwise, and if anything is
  /// wrong with it, does nothing and returns false.
  [[nodiscard]] bool send_at_once(const Tensor& tensor, int peer, std::int64_t tag) noexcept;

  /// Throws, with nothing posted, if the message is not valid or the group takes no more.
  void post(const std::shared_ptr<Message>& message);
  void finish(Request& request, Caller& caller) override;
  void expect(Request& request) override { static_cast<Message&>(request).start_clock(); }

  /// Fails every message, present and future, and tells the peers. The fabric has been destroyed
  /// when it returns, unless another thread is slow to leave it. If the process is `exiting`, both
  /// wait for its exit, and the peers are told only if that succeeds.
  void close(const Error& why, bool exiting = false);

  // These call their namesakes in p2p::Engine, unless the group has been closed.
  void stop_sending(const Error& why);
  [[nodiscard]] bool await_last_messages(Caller& caller);
  [[nodiscard]] std::vector<p2p::Engine::Unexpected> take_unreceived();
  void adopt(std::vector<p2p::Engine::Unexpected> unreceived);

  /// Withdraws the receives, and closes once the sends that a Work still refers to have ended.
  void close_after_sends(const Error& why);

  /// As p2p::Engine's. There are none once the messages are closed.
  [[nodiscard]] std::vector<int> ranks_that_are(p2p::Presence presence);

 private:
  using Id = p2p::Engine::RequestId;

  /// Returns the engine, or null after `close`.
  std::shared_ptr<p2p::Engine> open();
  /// Ends the messages that the engine has completed.
  void collect(p2p::Engine& engine);
  /// Returns when the message may have ended. Returns false at the caller's timeout.
  bool advance(Message& message, Caller& caller);
  /// Makes sure that the message's memory is not touched again, and ends it with `why`.
  void withdraw(Id id, const Error& why);
  void check(const Message& message) const;
  void withdraw_late(const Message& message);
  void run_thread();
  /// Needs the mutex.
  [[nodiscard]] bool has_wanted_send() const;

  const int rank_;
  const int size_;
  std::mutex mutex_;  // Guards the rest.
  std::shared_ptr<p2p::Engine> engine_;
  std::optional<Error> closed_;
  std::unordered_map<Id, std::shared_ptr<Message>> pending_;
  Id last_id_ = 0;
  bool has_thread_ = false;
  std::optional<Error> lingering_;
};

}  // namespace symmem::engine

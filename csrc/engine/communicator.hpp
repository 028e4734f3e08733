// The engine's side of one process group, which takes the c10d backend's collectives and messages.
#pragma once

#include "engine/messages.hpp"
#include "engine/operation.hpp"
#include "engine/queue.hpp"
#include "engine/work.hpp"

namespace symmem::engine {

/// How a group's ranks reach each other.
struct Connection {
  std::shared_ptr<Group> group;
  std::unique_ptr<Transport> transport;
  std::shared_ptr<Messages> messages;
};

/// What one call of a front end asks for: usually one operation, and several if it is coalesced.
struct Batch {
  /// Adds an operation on the next outputs and the next inputs. `tensors` must be complete.
  void add(Operation operation, std::size_t output_count, std::size_t input_count);

  /// Makes this a batch of one operation, which has a `problem`, and of no tensors.
  void refuse(Operation operation);

  /// All outputs come first. The operations refer to these, so the vector must not grow.
  std::vector<Tensor> tensors;
  std::size_t outputs = 0;
  std::vector<Operation> operations;
};

/// What an asynchronous call needs besides its arguments.
struct Submission {
  Owner owner;
  const char* site;
  Seconds timeout;
};

/// A Communicator is thread-safe. In a forked child, every call throws.
class Communicator {
 public:
  /// A call that finds no connection calls `reconnect`, which must `connect` or throw.
  Communicator(Seconds timeout, std::function<void()> reconnect);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  /// The timeout of a call that names none.
  [[nodiscard]] Seconds timeout() const noexcept {
    return Seconds(timeout_.load(std::memory_order_relaxed));
  }
  void set_timeout(Seconds timeout);

  void connect(Connection connection);

  enum class CloseReason : std::uint8_t {
    pause,     ///< The next call connects again. Messages that have arrived are kept for it.
    abort,     ///< Later calls fail.
    shutdown,  ///< Later calls fail, but sends may still be delivered.
    exit,      ///< As `abort`, but peers take it for a death unless the process exits with 0.
  };

  /// Leaves the group. What is in progress fails with `why`.
  void disconnect(const Error& why, CloseReason reason);

  /// Runs the batch here, after the collectives that were submitted before.
  void run(const Batch& batch, Caller& caller);
  std::shared_ptr<Work> submit(Batch batch, Submission submission, Caller& caller);

  /// Queues a front end's own function, which may `run` batches. Errors call it `name`.
  std::shared_ptr<Work> submit(std::string name, std::function<void(Caller&)> task,
                               Submission submission, Caller& caller);

  /// Calls Messages::send_at_once, or returns false if there is no connection.
  [[nodiscard]] bool send_at_once(const Tensor& tensor, int peer, std::int64_t tag) noexcept;

  /// `peer` is empty for a receive from any rank.
  std::shared_ptr<Work> post(Tensor tensor, bool sending, std::optional<int> peer, std::int64_t tag,
                             Submission submission);

  /// Returns once the collectives that were submitted before have ended.
  void flush(Caller& caller);

  /// Flushes a group that is about to end. If some rank does not join a collective within a few
  /// seconds, that one and the rest fail with `why`.
  void drain(const Error& why, Caller& caller);

 private:
  std::shared_ptr<const Connection> connection();
  /// Returns null if there is no connection, and in a forked child.
  std::shared_ptr<const Connection> current_connection() noexcept;

  const std::function<void()> reconnect_;
  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::atomic<double> timeout_;  // Relaxed: it guards nothing.
  ForkGuard fork_guard_;

  std::mutex mutex_;  // Guards the rest.
  std::shared_ptr<const Connection> connection_;
  std::optional<Error> ended_;
  std::vector<p2p::Engine::Unexpected> unreceived_;  // Messages kept from the last pause.
};

}  // namespace symmem::engine

#include "engine/communicator.hpp"

namespace symmem::engine {
namespace {

class BatchRequest final : public QueuedRequest {
 public:
  // Moving a vector leaves its elements where they are, so the operations still refer to them.
  BatchRequest(Batch batch, std::shared_ptr<const Connection> connection, Submission submission)
      : QueuedRequest(std::move(batch.tensors), std::move(submission.owner), submission.site,
                      submission.timeout),
        operations_(std::move(batch.operations)),
        connection_(std::move(connection)) {}

  [[nodiscard]] std::string name() const override {
    return std::string(operations_.empty() ? "a coalesced call"
                                           : name_of(operations_.front().kind));
  }

  void run(Caller& caller) override {
    // A Work that outlives its group must not keep the connection.
    const std::shared_ptr<const Connection> connection = std::move(connection_);
    engine::run(operations_, *connection->group, *connection->transport, caller);
  }

  [[nodiscard]] bool is_quick() override {
    const auto is_small = [](const Tensor& tensor) {
      return tensor.nbytes() <= collectives::kBriefBytes;
    };
    if (operations_.size() != 1 || !std::ranges::all_of(tensors(), is_small)) return false;
    // An uneven all_to_all lasts as long as its largest piece, which may be between other ranks.
    const Operation::Kind kind = operations_.front().kind;
    if (kind == Operation::Kind::all_to_all_rows || kind == Operation::Kind::all_to_all_list)
      return false;
    const std::shared_ptr<Exchange> exchange = connection_->group->exchange();
    return exchange && exchange->peers_are_at_hand();
  }

 private:
  const std::vector<Operation> operations_;
  std::shared_ptr<const Connection> connection_;
};

class TaskRequest final : public QueuedRequest {
 public:
  TaskRequest(std::string name, std::function<void(Caller&)> task, Submission submission)
      : QueuedRequest({}, std::move(submission.owner), submission.site, submission.timeout),
        name_(std::move(name)),
        task_(std::move(task)) {}

  [[nodiscard]] std::string name() const override { return name_; }
  void run(Caller& caller) override { std::exchange(task_, nullptr)(caller); }

 private:
  const std::string name_;
  std::function<void(Caller&)> task_;
};

}  // namespace

void Batch::add(Operation operation, std::size_t output_count, std::size_t input_count) {
  const bool first = operations.empty();
  operation.outputs = {first ? tensors.data() : std::to_address(operations.back().outputs.end()),
                       output_count};
  operation.inputs = {
      first ? tensors.data() + outputs : std::to_address(operations.back().inputs.end()),
      input_count};
  operations.push_back(std::move(operation));
}

void Batch::refuse(Operation operation) {
  *this = {};
  operations.push_back(std::move(operation));
}

Communicator::~Communicator() {
  disconnect(Error(ErrorKind::invalid_argument, "the group has been destroyed"), Parting::abort);
}

void Communicator::set_timeout(Seconds timeout) {
  if (timeout <= Seconds::zero()) {
    throw Error(ErrorKind::invalid_argument, "timeout is ", timeout.count(),
                " s, but it must be positive");
  }
  timeout_.store(timeout.count(), std::memory_order_relaxed);
}

void Communicator::connect(Connection connection) {
  auto made = std::make_shared<const Connection>(std::move(connection));
  const std::scoped_lock lock(mutex_);
  connection_.swap(made);
}

void Communicator::disconnect(const Error& why, Parting parting) {
  if (fork_guard_.inherited()) return;
  std::unique_lock lock(mutex_);
  if (parting != Parting::pause && !ended_) ended_ = why;
  const std::shared_ptr<const Connection> connection = std::move(connection_);
  lock.unlock();
  if (!connection) return;
  parting == Parting::shutdown ? connection->messages->close_after_sends(why)
                               : connection->messages->close(why);
  connection->group->close();
}

std::shared_ptr<const Connection> Communicator::connection() {
  if (fork_guard_.inherited()) {
    throw Error(ErrorKind::invalid_argument,
                "the group belongs to the parent of this forked process");
  }
  for (;; reconnect_()) {
    const std::scoped_lock lock(mutex_);
    if (ended_) throw Error(*ended_);
    if (connection_) return connection_;
  }
}

void Communicator::run(const Batch& batch, Caller& caller) {
  const std::shared_ptr<const Connection> open = connection();
  bool begun = false;
  try {
    queue_->run_now(caller, [&] {
      begun = true;
      engine::run(batch.operations, *open->group, *open->transport, caller);
    });
  } catch (...) {
    // The peers still make this call, and would take this rank's next one for it.
    if (!begun)
      open->group->poison(Error(ErrorKind::peer_timeout,
                                "a collective was interrupted while it waited for an earlier one"));
    throw;
  }
}

std::shared_ptr<Work> Communicator::submit(Batch batch, Submission submission, Caller& caller) {
  const std::size_t outputs = batch.outputs;
  auto request =
      std::make_shared<BatchRequest>(std::move(batch), connection(), std::move(submission));
  auto work = std::make_shared<Work>(request, queue_, outputs);
  queue_->submit(request, caller);
  return work;
}

std::shared_ptr<Work> Communicator::submit(std::string name, std::function<void(Caller&)> task,
                                           Submission submission, Caller& caller) {
  connection();
  auto request =
      std::make_shared<TaskRequest>(std::move(name), std::move(task), std::move(submission));
  auto work = std::make_shared<Work>(request, queue_, 0);
  queue_->submit(request, caller);
  return work;
}

bool Communicator::send_at_once(const Tensor& tensor, int peer, std::int64_t tag) noexcept {
  if (fork_guard_.inherited()) return false;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Messages> messages = connection_ ? connection_->messages : nullptr;
  lock.unlock();
  return messages && messages->send_at_once(tensor, peer, tag);
}

std::shared_ptr<Work> Communicator::post(Tensor tensor, bool sending, std::optional<int> peer,
                                         std::int64_t tag, Submission submission) {
  const std::shared_ptr<Messages> messages = connection()->messages;
  if (peer && *peer < 0)
    throw Error(ErrorKind::invalid_argument, "the peer is ", *peer, ", but ranks start at 0");
  std::vector<Tensor> tensors;
  tensors.push_back(std::move(tensor));
  const auto message = std::make_shared<Message>(std::move(tensors), std::move(submission.owner),
                                                 submission.site, submission.timeout);
  message->sending = sending;
  message->peer = peer.value_or(p2p::kAnyRank);
  message->tag = tag;
  auto work = std::make_shared<Work>(message, messages, sending ? 0 : 1);
  messages->post(message);
  return work;
}

void Communicator::flush(Caller& caller) {
  if (!fork_guard_.inherited()) queue_->run_now(caller, [] {});
}

}  // namespace symmem::engine

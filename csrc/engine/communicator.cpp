#include "engine/communicator.hpp"

#include "engine/callback.hpp"

namespace symmem::engine {
namespace {

std::string name_of_batch(std::span<const Operation> operations) {
  return std::string(operations.empty() ? "a coalesced call" : name_of(operations.front().kind));
}

std::shared_ptr<QueuedCall> call_for(std::span<const Operation> operations,
                                     const Connection& connection, const Queue& queue,
                                     Seconds timeout) {
  const bool barrier = !operations.empty() && operations.front().kind == Operation::Kind::barrier;
  return std::make_shared<QueuedCall>(QueuedCall{.name = name_of_batch(operations),
                                                 .timeout = timeout,
                                                 .group = connection.group,
                                                 .origin = CallOrigin::of_this_thread(queue.id()),
                                                 .moves_data = !barrier});
}

/// Closes the group if the ranks have failed to gather for one collective within `kStuckAfter`.
class Watchdog final : public DelegatingCaller {
 public:
  Watchdog(Caller& caller, Group& group, const Error& why)
      : DelegatingCaller(caller, caller.timeout()),
        group_(group),
        why_(why),
        stage_(group.progress()) {}

  void check_interrupt() override {
    DelegatingCaller::check_interrupt();
    const std::uint64_t before = std::exchange(stage_, group_.progress());
    if (stage_ != before || stage_ % 2 == 1) since_ = Clock::now();
    if (Clock::now() - since_ > kStuckAfter) group_.close(why_);
  }

 private:
  static constexpr Seconds kStuckAfter{5};

  Group& group_;
  const Error& why_;
  std::uint64_t stage_;
  Clock::time_point since_ = Clock::now();
};

class BatchRequest final : public QueuedRequest {
 public:
  // Moving a vector leaves its elements where they are, so the operations still refer to them.
  BatchRequest(Batch batch, const std::shared_ptr<const Connection>& connection,
               Submission submission)
      : QueuedRequest(std::move(batch.tensors), std::move(submission.owner), submission.site,
                      submission.timeout),
        operations_(std::move(batch.operations)),
        connection_(connection) {}

  [[nodiscard]] std::string name() const override { return name_of_batch(operations_); }

  void run(Caller& caller) override {
    const std::shared_ptr<const Connection> connection = connection_.lock();
    if (!connection)
      throw Error(ErrorKind::invalid_argument, name(), ": the group has been destroyed");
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
    const std::shared_ptr<const Connection> connection = connection_.lock();
    const std::shared_ptr<Exchange> exchange = connection ? connection->group->exchange() : nullptr;
    return exchange && exchange->peers_are_ready();
  }

 private:
  const std::vector<Operation> operations_;
  // A Work that outlives its group must not keep the connection.
  const std::weak_ptr<const Connection> connection_;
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

Communicator::Communicator(Seconds timeout, std::function<void()> reconnect)
    : reconnect_(std::move(reconnect)), timeout_(timeout.count()) {
  FutureCallback::announce_to(queue_);
}

Communicator::~Communicator() {
  disconnect(Error(ErrorKind::invalid_argument, "the group has been destroyed"),
             CloseReason::abort);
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
  std::unique_lock lock(mutex_);
  std::vector<p2p::Engine::Unexpected> unreceived = std::exchange(unreceived_, {});
  lock.unlock();
  made->messages->adopt(std::move(unreceived));
  lock.lock();
  connection_.swap(made);
}

void Communicator::disconnect(const Error& why, CloseReason reason) {
  if (fork_guard_.inherited()) return;
  std::unique_lock lock(mutex_);
  if (reason != CloseReason::pause && !ended_) ended_ = why;
  const std::shared_ptr<const Connection> connection = std::move(connection_);
  lock.unlock();
  if (!connection) return;
  if (reason == CloseReason::abort) connection->transport->prepare_to_abort();
  if (reason == CloseReason::pause) {
    std::vector<p2p::Engine::Unexpected> unreceived = connection->messages->take_unreceived();
    const std::scoped_lock again(mutex_);
    unreceived_ = std::move(unreceived);
  }
  reason == CloseReason::shutdown ? connection->messages->close_after_sends(why)
                                  : connection->messages->close(why, reason == CloseReason::exit);
  connection->group->close(why);
}

std::shared_ptr<const Connection> Communicator::current_connection() noexcept {
  if (fork_guard_.inherited()) return nullptr;
  const std::scoped_lock lock(mutex_);
  return connection_;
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
  const auto body = [&] { engine::run(batch.operations, *open->group, *open->transport, caller); };
  queue_->run_now(call_for(batch.operations, *open, *queue_, caller.timeout()), caller,
                  std::cref(body));
}

std::shared_ptr<Work> Communicator::submit(Batch batch, Submission submission, Caller& caller) {
  const std::size_t outputs = batch.outputs;
  const std::shared_ptr<const Connection> open = connection();
  const std::shared_ptr<QueuedCall> call =
      call_for(batch.operations, *open, *queue_, submission.timeout);
  call->request = std::make_shared<BatchRequest>(std::move(batch), open, std::move(submission));
  auto work = std::make_shared<Work>(call->request, queue_, outputs);
  queue_->submit(call, caller);
  return work;
}

std::shared_ptr<Work> Communicator::submit(std::string name, std::function<void(Caller&)> task,
                                           Submission submission, Caller& caller) {
  const std::shared_ptr<QueuedCall> call = call_for({}, *connection(), *queue_, submission.timeout);
  call->name = name;
  call->restartable = false;
  call->request =
      std::make_shared<TaskRequest>(std::move(name), std::move(task), std::move(submission));
  auto work = std::make_shared<Work>(call->request, queue_, 0);
  queue_->submit(call, caller);
  return work;
}

bool Communicator::send_at_once(const Tensor& tensor, int peer, std::int64_t tag) noexcept {
  const std::shared_ptr<const Connection> open = current_connection();
  return open && open->messages->send_at_once(tensor, peer, tag);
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
  if (!fork_guard_.inherited()) queue_->flush(caller);
}

void Communicator::drain(const Error& why, Caller& caller) {
  const std::shared_ptr<const Connection> open = current_connection();
  if (!open) return flush(caller);
  Watchdog watch(caller, *open->group, why);
  flush(watch);
}

}  // namespace symmem::engine

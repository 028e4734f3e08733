#include "engine/messages.hpp"

#include <thread>

#include "engine/threads.hpp"

namespace symmem::engine {
namespace {

constexpr Seconds kCheckDeadlinesEvery{50e-3};

/// Waits on behalf of `caller`, until a message's own deadline.
class MessageCaller final : public Caller {
 public:
  MessageCaller(const Message& message, Caller& caller) noexcept
      : Caller(message.time_left(Clock::now())), caller_(caller) {}

  void will_block() noexcept override { caller_.will_block(); }
  void check_interrupt() override { caller_.check_interrupt(); }

 private:
  Caller& caller_;
};

}  // namespace

std::string Message::name() const {
  const std::string whom = peer == p2p::kAnyRank ? "any rank" : cat("rank ", peer);
  return cat(sending ? "send(" : "recv(", buffer.size(), " bytes, ", sending ? "to " : "from ",
             whom, ", tag ", tag, ")");
}

void Messages::check(const Message& message) const {
  if (message.peer >= size_) {
    throw Error(ErrorKind::invalid_argument, "the peer is ", message.peer,
                ", but the ranks are 0 to ", size_ - 1);
  }
  if (message.tag < 0 || message.tag > INT32_MAX) {
    throw Error(ErrorKind::invalid_argument, "tag is ", message.tag, "; expected 0 to ", INT32_MAX);
  }
  if (!message.sending) message.tensors().front().check_writable();
}

void Messages::post(const std::shared_ptr<Message>& message) {
  check(*message);
  // A receive's copy starts as the tensor, since a short message leaves the rest as it was.
  collectives::Operand operand = message->tensors().front().operand();
  if (!operand.plain()) operand = message->copy.emplace(operand).operand();
  message->buffer = {operand.data, operand.nbytes};

  std::unique_lock lock(mutex_);
  if (!has_thread_) has_thread_ = start_thread([self = shared_from_this()] { self->run_thread(); });
  if (!has_thread_) {
    throw Error(ErrorKind::out_of_memory,
                "cannot start the thread that moves messages (see ulimit -u and -v)");
  }
  message->id = ++last_id_;
  pending_.emplace(message->id, message);
  lock.unlock();
  try {
    start(message->id, *message);
  } catch (const Error&) {
    lock.lock();
    pending_.erase(message->id);
    throw;
  }
}

void Messages::finish(Request& request, Caller& caller) {
  auto& message = static_cast<Message&>(request);
  message.start_clock();
  MessageCaller until_deadline(message, caller);
  try {
    while (!message.ended() && advance(message, until_deadline)) {
    }
  } catch (...) {
    withdraw(message.id, Error(ErrorKind::peer_timeout, "a wait for a message was interrupted"));
    throw;
  }
  if (message.ended()) return;
  withdraw_late(message);
  caller.will_block();
  Caller patience(message.timeout());  // Another thread is ending it.
  if (!message.sleep_until_ended(patience))
    throw Error(ErrorKind::peer_timeout, message.name(), " did not end");
}

void Messages::withdraw_late(const Message& message) {
  withdraw(message.id, Error(ErrorKind::peer_timeout, "the peer did not answer within ",
                             message.timeout().count(), " s"));
}

void Messages::complete(Id id, int peer, const std::optional<Error>& error) {
  std::unique_lock lock(mutex_);
  auto node = pending_.extract(id);
  lock.unlock();
  if (!node) return;
  Message& message = *node.mapped();
  std::optional<Error> failure;
  if (error) {
    failure.emplace(error->kind(), message.name(), " failed on rank ", rank_, ": ", error->what());
  } else if (message.copy && !message.sending) {
    message.tensors().front().operand().write(message.copy->data());
  }
  message.copy.reset();
  Request::end(std::move(node.mapped()), std::move(failure), peer);
}

void Messages::fail_all(const Error& why) {
  std::vector<Id> ids;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, message] : pending_) ids.push_back(id);
  }
  for (const Id id : ids) complete(id, -1, why);
}

bool Messages::has_wanted_send() const {
  return std::ranges::any_of(pending_, [](const auto& entry) {
    return entry.second->sending && !entry.second->abandoned();
  });
}

void Messages::linger(const Error& why) {
  std::unique_lock lock(mutex_);
  if (!has_wanted_send()) {
    lock.unlock();
    return close(why);
  }
  lingering_ = why;
  std::vector<Id> receives;
  for (const auto& [id, message] : pending_) {
    message->start_clock();
    if (!message->sending) receives.push_back(id);
  }
  lock.unlock();
  for (const Id id : receives) withdraw(id, why);
}

void Messages::serve(Caller& caller) { std::this_thread::sleep_for(caller.timeout()); }

void Messages::run_thread() {
  for (Id seen = 0;;) {
    Caller period(kCheckDeadlinesEvery);
    serve(period);
    std::vector<std::shared_ptr<Message>> late;
    {
      std::unique_lock lock(mutex_);
      if (lingering_ && !has_wanted_send()) {
        const Error why = *lingering_;
        lock.unlock();
        return close(why);
      }
      if (std::exchange(seen, last_id_) == last_id_ && pending_.empty()) {
        has_thread_ = false;
        return;
      }
      const Clock::time_point now = Clock::now();
      for (const auto& [id, message] : pending_) {
        if (message->time_left(now) < Seconds::zero()) late.push_back(message);
      }
    }
    for (const std::shared_ptr<Message>& message : late) withdraw_late(*message);
  }
}

}  // namespace symmem::engine

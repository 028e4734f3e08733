#include "engine/messages.hpp"

#include <thread>

#include "engine/threads.hpp"
#include "host/exit.hpp"

namespace symmem::engine {
namespace {

constexpr Seconds kCheckDeadlinesEvery{50e-3};

bool is_valid(std::int64_t tag) noexcept { return tag >= 0 && tag <= INT32_MAX; }

}  // namespace

std::string Message::name() const {
  const std::string whom = peer == p2p::kAnyRank ? "any rank" : cat("rank ", peer);
  return cat(sending ? "send(" : "recv(", buffer.size(), " bytes, ", sending ? "to " : "from ",
             whom, ", tag ", tag, ")");
}

Messages::Messages(std::unique_ptr<p2p::Fabric> fabric)
    : rank_(fabric->rank),
      size_(fabric->size),
      engine_(std::make_shared<p2p::Engine>(std::move(fabric))) {}

Messages::~Messages() {
  if (engine_ && !engine_->inherited())
    close(Error(ErrorKind::invalid_argument, "the group has been destroyed"));
}

std::shared_ptr<p2p::Engine> Messages::open() {
  const std::scoped_lock lock(mutex_);
  return engine_;
}

void Messages::check(const Message& message) const {
  if (message.peer >= size_) {
    throw Error(ErrorKind::invalid_argument, "the peer is ", message.peer,
                ", but the ranks are 0 to ", size_ - 1);
  }
  if (!is_valid(message.tag)) {
    throw Error(ErrorKind::invalid_argument, "tag is ", message.tag, "; expected 0 to ", INT32_MAX);
  }
  if (!message.sending) message.tensors().front().check_writable();
}

bool Messages::send_at_once(const Tensor& tensor, int peer, std::int64_t tag) noexcept {
  const collectives::Operand operand = tensor.operand();
  if (!operand.plain() || peer < 0 || peer >= size_ || !is_valid(tag)) return false;
  const std::shared_ptr<p2p::Engine> engine = open();
  return engine && engine->send_at_once(peer, tag, {operand.data, operand.nbytes});
}

void Messages::post(const std::shared_ptr<Message>& message) {
  check(*message);
  // A receive's copy starts as the tensor, since a short message leaves the rest as it was.
  collectives::Operand operand = message->tensors().front().operand();
  if (!operand.plain()) operand = message->copy.emplace(operand).operand();
  message->buffer = {operand.data, operand.nbytes};

  std::unique_lock lock(mutex_);
  if (closed_) throw Error(*closed_);
  const std::shared_ptr<p2p::Engine> engine = engine_;
  if (!has_thread_) has_thread_ = start_thread([self = shared_from_this()] { self->run_thread(); });
  if (!has_thread_) {
    throw Error(ErrorKind::out_of_memory,
                "cannot start the thread that moves messages (see ulimit -u and -v)");
  }
  message->id = ++last_id_;
  pending_.emplace(message->id, message);
  lock.unlock();
  try {
    if (message->sending) {
      engine->send(message->id, message->peer, message->tag, message->buffer);
    } else {
      engine->receive(message->id, message->peer, message->tag, message->buffer);
    }
  } catch (const Error&) {
    lock.lock();
    pending_.erase(message->id);
    throw;
  }
  collect(*engine);
}

bool Messages::advance(Message& message, Caller& caller) {
  const std::shared_ptr<p2p::Engine> engine = open();
  if (!engine) return message.sleep_until_ended(caller);
  const bool in_time = engine->wait(message.id, caller);
  collect(*engine);
  // Other messages can keep `wait` from ever sleeping, and so from seeing the deadline or Ctrl-C.
  if (!in_time || message.ended()) return in_time;
  caller.check_interrupt();
  return caller.time_left() > Seconds::zero();
}

void Messages::withdraw(Id id, const Error& why) {
  if (const std::shared_ptr<p2p::Engine> engine = open()) {
    engine->withdraw(id, why);
    collect(*engine);
  }
}

void Messages::finish(Request& request, Caller& caller) {
  auto& message = static_cast<Message&>(request);
  message.start_clock();
  DelegatingCaller until_deadline(caller, message.time_left(Clock::now()));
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
  Caller grace(message.timeout());  // Another thread is ending the message.
  if (!message.sleep_until_ended(grace))
    throw Error(ErrorKind::peer_timeout, message.name(), " did not end");
}

void Messages::withdraw_late(const Message& message) {
  withdraw(message.id, Error(ErrorKind::peer_timeout, "the peer did not answer within ",
                             message.timeout().count(), " s"));
}

void Messages::collect(p2p::Engine& engine) {
  while (const std::optional<p2p::Engine::Completion> done = engine.take_completion()) {
    std::unique_lock lock(mutex_);
    std::shared_ptr<Message> message = std::move(pending_.extract(done->request).mapped());
    lock.unlock();
    std::optional<Error> failure;
    if (const std::optional<Error>& error = done->error) {
      failure.emplace(error->kind(), message->name(), " failed on rank ", rank_, ": ",
                      error->what());
    } else if (message->copy && !message->sending) {
      message->tensors().front().operand().write(message->copy->data());
    }
    message->copy.reset();
    Request::end(std::move(message), std::move(failure), done->peer);
  }
}

void Messages::stop_sending(const Error& why) {
  if (const std::shared_ptr<p2p::Engine> engine = open()) engine->stop_sending(why);
}

bool Messages::await_last_messages(Caller& caller) {
  const std::shared_ptr<p2p::Engine> engine = open();
  return !engine || engine->await_last_messages(caller);
}

std::vector<p2p::Engine::Unexpected> Messages::take_unreceived() {
  const std::shared_ptr<p2p::Engine> engine = open();
  return engine ? engine->take_unreceived() : std::vector<p2p::Engine::Unexpected>();
}

void Messages::adopt(std::vector<p2p::Engine::Unexpected> unreceived) {
  if (const std::shared_ptr<p2p::Engine> engine = open()) engine->adopt(std::move(unreceived));
}

void Messages::close(const Error& why, bool exiting) {
  std::unique_lock lock(mutex_);
  if (closed_) return;
  closed_ = why;
  const std::shared_ptr<p2p::Engine> engine = std::move(engine_);
  lock.unlock();
  exiting ? engine->leave_silently(why) : engine->leave(why);
  collect(*engine);
  if (exiting) {
    return host::at_exit([engine](bool succeeded) {
      if (succeeded) engine->say_farewell();
    });
  }
  // Leaving has woken every thread that was in the engine, and each lets go of it at once.
  for (Caller grace(Seconds(1)); engine.use_count() > 1 && grace.time_left() > Seconds::zero();) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

bool Messages::has_wanted_send() const {
  return std::ranges::any_of(pending_, [](const auto& entry) {
    return entry.second->sending && !entry.second->abandoned();
  });
}

void Messages::close_after_sends(const Error& why) {
  std::unique_lock lock(mutex_);
  if (!has_wanted_send()) {
    lock.unlock();
    return close(why);
  }
  lingering_ = why;
  for (const auto& [id, message] : pending_) message->start_clock();
  lock.unlock();
  if (const std::shared_ptr<p2p::Engine> engine = open()) {
    engine->withdraw_unmatched_receives(why);
    collect(*engine);
  }
}

std::vector<int> Messages::ranks_that_are(p2p::Presence presence) {
  const std::shared_ptr<p2p::Engine> engine = open();
  if (!engine) return {};
  std::vector<int> ranks = engine->ranks_that_are(presence);
  collect(*engine);
  return ranks;
}

void Messages::run_thread() {
  for (Id seen = 0;;) {
    Caller period(kCheckDeadlinesEvery);
    if (const std::shared_ptr<p2p::Engine> engine = open()) {
      while (period.time_left() > Seconds::zero() && engine->serve(period)) collect(*engine);
    }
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

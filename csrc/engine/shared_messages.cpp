#include "engine/shared_messages.hpp"

#include <thread>

namespace symmem::engine {

SharedMessages::SharedMessages(host::LocalRanks ranks, const host::SharedFile& file,
                               Heap& accountant)
    : Messages(static_cast<int>(std::ranges::find(ranks.peers, nullptr) - ranks.peers.begin()),
               static_cast<int>(ranks.peers.size())),
      accountant_(accountant),
      workspace_(static_cast<std::ptrdiff_t>(p2p::Engine::bytes_per_rank(ranks.peers.size()))),
      endpoint_(std::move(ranks.endpoint)),
      engine_(std::make_shared<p2p::Engine>(std::move(ranks.peers), file)) {
  accountant_.add_overhead(workspace_);
}

SharedMessages::~SharedMessages() {
  if (engine_ && !engine_->inherited())
    close(Error(ErrorKind::invalid_argument, "the group has been destroyed"));
}

std::shared_ptr<p2p::Engine> SharedMessages::open() {
  const std::scoped_lock lock(mutex_);
  return engine_;
}

void SharedMessages::collect(p2p::Engine& engine) {
  while (const auto done = engine.take_completion())
    complete(done->request, done->peer, done->error);
}

void SharedMessages::start(Id id, const Message& message) {
  std::unique_lock lock(mutex_);
  if (closed_) throw Error(*closed_);
  const std::shared_ptr<p2p::Engine> engine = engine_;
  lock.unlock();
  if (message.sending) {
    engine->send(id, message.peer, message.tag, message.buffer);
  } else {
    engine->receive(id, message.peer, message.tag, message.buffer);
  }
  collect(*engine);
}

bool SharedMessages::advance(Message& message, Caller& caller) {
  const std::shared_ptr<p2p::Engine> engine = open();
  if (!engine) return message.sleep_until_ended(caller);
  const bool in_time = engine->wait(message.id, caller);
  collect(*engine);
  // Other messages can keep `wait` from ever sleeping, and so from seeing the deadline or Ctrl-C.
  if (!in_time || message.ended()) return in_time;
  caller.check_interrupt();
  return caller.time_left() > Seconds::zero();
}

void SharedMessages::serve(Caller& caller) {
  const std::shared_ptr<p2p::Engine> engine = open();
  while (engine && caller.time_left() > Seconds::zero() && engine->serve(caller)) collect(*engine);
}

void SharedMessages::withdraw(Id id, const Error& why) {
  if (const std::shared_ptr<p2p::Engine> engine = open()) {
    engine->withdraw(id, why);
    collect(*engine);
  }
}

void SharedMessages::close(const Error& why) {
  std::unique_lock lock(mutex_);
  if (closed_) return;
  closed_ = why;
  std::shared_ptr<p2p::Engine> engine = std::move(engine_);
  const std::shared_ptr<host::Endpoint> endpoint = std::move(endpoint_);
  lock.unlock();
  engine->leave(why);
  collect(*engine);
  // Leaving has woken every thread that was in the engine, and each lets go of it at once.
  for (Caller patience(Seconds(1));
       engine.use_count() > 1 && patience.time_left() > Seconds::zero();) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  engine.reset();
  accountant_.add_overhead(-workspace_);
  endpoint->notice_deaths();  // So that it forgets the peers that only this group needed.
}

}  // namespace symmem::engine

#include "engine/callback.hpp"

#include "core/collective.hpp"

namespace symmem::engine {
namespace {

struct CallbackRegistry {
  std::vector<std::weak_ptr<Queue>> queues;
  CallbackId last_id = kNoCallback;
};

/// The caller must hold `fork_mutex()`. The registry is never destroyed.
CallbackRegistry& registry() {
  static constinit CallbackRegistry* made = nullptr;
  if (!made) made = new CallbackRegistry;
  return *made;
}

}  // namespace

void FutureCallback::announce_to(const std::shared_ptr<Queue>& queue) {
  const std::scoped_lock lock(fork_mutex());
  std::erase_if(registry().queues, [](const std::weak_ptr<Queue>& each) { return each.expired(); });
  registry().queues.push_back(queue);
}

FutureCallback::FutureCallback(std::string_view name) {
  std::unique_lock lock(fork_mutex());
  id_ = ++registry().last_id;
  queues_ = registry().queues;
  lock.unlock();
  const std::uint64_t function = Signature{.name = name}.fingerprint();
  for (const std::weak_ptr<Queue>& each : queues_) {
    if (const std::shared_ptr<Queue> queue = each.lock())
      queue->attach(running_callback(), id_, function);
  }
}

void FutureCallback::detach() noexcept {
  for (const std::weak_ptr<Queue>& each : std::exchange(queues_, {})) {
    if (const std::shared_ptr<Queue> queue = each.lock()) queue->detach(id_);
  }
}

}  // namespace symmem::engine

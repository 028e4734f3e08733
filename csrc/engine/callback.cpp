#include "engine/callback.hpp"

#include "core/collective.hpp"

namespace symmem::engine {
namespace {

struct Audience {
  std::vector<std::weak_ptr<Queue>> queues;
  CallbackId last_id = kNoCallback;
};

/// Needs `fork_mutex()`. It is never destroyed.
Audience& audience() {
  static constinit Audience* made = nullptr;
  if (!made) made = new Audience;
  return *made;
}

}  // namespace

void Callback::announce_to(const std::shared_ptr<Queue>& queue) {
  const std::scoped_lock lock(fork_mutex());
  std::erase_if(audience().queues, [](const std::weak_ptr<Queue>& each) { return each.expired(); });
  audience().queues.push_back(queue);
}

Callback::Callback(std::string_view name) {
  std::unique_lock lock(fork_mutex());
  id_ = ++audience().last_id;
  queues_ = audience().queues;
  lock.unlock();
  const std::uint64_t function = Signature{.name = name}.fingerprint();
  for (const std::weak_ptr<Queue>& each : queues_) {
    if (const std::shared_ptr<Queue> queue = each.lock())
      queue->attach(running_callback(), id_, function);
  }
}

void Callback::detach() noexcept {
  for (const std::weak_ptr<Queue>& each : std::exchange(queues_, {})) {
    if (const std::shared_ptr<Queue> queue = each.lock()) queue->detach(id_);
  }
}

}  // namespace symmem::engine

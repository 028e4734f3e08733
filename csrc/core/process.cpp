#include "core/process.hpp"

#include <pthread.h>

namespace symmem {

ForkGuard::ForkGuard() noexcept : forks_at_birth_(forks.load(std::memory_order_relaxed)) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { forks.fetch_add(1, std::memory_order_relaxed); });
}

}  // namespace symmem

// The kernels that update a word and wait on a flag. Each has one thread.
#include "nvshmem/deadline.cuh"
#include "signals/device_job.hpp"

namespace symmem::signals::kernel {

template <class Bits>
void update_bits(const UpdateJob& job) {
  auto* const word = reinterpret_cast<Bits*>(job.word);
  const auto value = static_cast<Bits>(job.update.value);
  const Update::Kind kind = job.update.kind;
  const Bits old =
      kind == Update::Kind::swap ? device::exchange(word, value)
      : kind == Update::Kind::compare_swap
          ? device::compare_exchange(word, static_cast<Bits>(job.update.expected), value)
          : device::fetch_add(word, value);
  if (job.old) *reinterpret_cast<Bits*>(job.old) = old;
}

}  // namespace symmem::signals::kernel

extern "C" __global__ void symmem_update(const symmem::signals::UpdateJob job) {
  using namespace symmem;
  if (job.update.kind == signals::Update::Kind::set) {
    // A store, since it must work between GPUs that have no atomics.
    device::store<device::Order::release>(reinterpret_cast<std::uint64_t*>(job.word),
                                          job.update.value);
  } else if (job.size == sizeof(std::uint64_t)) {
    signals::kernel::update_bits<std::uint64_t>(job);
  } else {
    signals::kernel::update_bits<std::uint32_t>(job);
  }
}

extern "C" __global__ void symmem_wait_until(const symmem::signals::WaitJob job) {
  using namespace symmem;
  nvshmem::WaitInfo wait = job.wait;
  const auto poll = [&] {
    return job.condition.holds(wait.seen = device::load<device::Order::acquire>(job.flag));
  };
  if (!device::Deadline(*job.status_page, wait.timeout_ns).retry(poll))
    device::stop_waiting(*job.status_page, wait, 0);
}

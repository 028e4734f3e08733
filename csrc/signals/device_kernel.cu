// The signal kernel. Its text is part of the extension, and NVRTC compiles it for the GPU at hand.
// Each thread exchanges signals with its own peers.
#include "nvshmem/deadline.cuh"
#include "signals/device_job.hpp"
#include "signals/protocol.hpp"

namespace symmem::signals::kernel {

using device::Order;

// A signal carries the sender's earlier writes to another GPU.
inline std::uint32_t load(const std::uint32_t* word) { return device::load<Order::acquire>(word); }

/// Only this rank writes the counter, so a load and a store are enough.
inline bool advance_if(bool may, std::uint32_t* counter) {
  if (may) device::store<Order::release>(counter, load(counter) + 1);
  return may;
}

/// Uses no atomic on the peer, since PCIe may have none. The receiver leaves a word alone while it
/// is 0, so only this rank's other streams could race with the store, and a local lock stops them.
inline bool try_put_in_pad(const DeviceJob& job, std::uint32_t* word) {
  const std::uintptr_t index = reinterpret_cast<std::uintptr_t>(word) / sizeof *word;
  std::uint32_t* const lock =
      &job.workspace->signal_locks[index % nvshmem::Workspace::kSignalLocks];
  if (!device::try_lock(lock)) return false;
  const bool empty = load(word) == 0;
  if (empty) device::store<Order::release>(word, 1);
  device::unlock(lock);
  return empty;
}

inline std::uint32_t* word(const DeviceJob& job, std::uint32_t receiver, std::uint32_t sender) {
  return protocol::word(job.pads[receiver], job.ranks, job.wait.channel, sender);
}

inline bool try_put(const DeviceJob& job, std::uint32_t peer) {
  NetworkChannel* network = job.network;
  if (!network) return try_put_in_pad(job, word(job, peer, job.wait.rank));
  return advance_if(load(&network->peer_taken) == load(&network->sent), &network->sent);
}

inline bool try_take(const DeviceJob& job, std::uint32_t peer) {
  NetworkChannel* network = job.network;
  if (!network) return device::compare_and_swap(word(job, job.wait.rank, peer), 1, 0);
  return advance_if(load(&network->peer_sent) != load(&network->taken), &network->taken);
}

}  // namespace symmem::signals::kernel

extern "C" __global__ void symmem_signal(const symmem::signals::DeviceJob job) {
  using namespace symmem::signals;
  symmem::device::Deadline deadline(*job.status_page, job.wait.timeout_ns);
  const bool barrier = job.steps == (DeviceJob::kPut | DeviceJob::kTake);
  for (std::uint32_t step = DeviceJob::kPut; step <= DeviceJob::kTake; ++step) {
    if ((job.steps & step) == 0) continue;
    for (std::uint32_t peer = job.first_peer + threadIdx.x; peer < job.end_peer;
         peer += blockDim.x) {
      if (barrier && peer == job.wait.rank) continue;
      const auto attempt = [&] {
        return step == DeviceJob::kPut ? kernel::try_put(job, peer) : kernel::try_take(job, peer);
      };
      if (!deadline.retry(attempt)) symmem::device::stop_waiting(*job.status_page, job.wait, peer);
    }
  }
}

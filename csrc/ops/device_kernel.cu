// The signal kernel. Its text is part of the extension, and NVRTC compiles it for the GPU at hand.
//
// A thread serves a peer. A wait that times out reports through the mailbox instead of trapping,
// which would take the whole CUDA context with it.
#include "ops/device_job.hpp"
#include "ops/signal_protocol.hpp"

namespace symmem::ops::kernel {

#ifdef __CUDACC_RTC__
inline std::uint64_t nanoseconds() {
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#endif

using nvshmem::Mailbox;

/// Repeats `attempt` until it succeeds or the job's time is up, and says which.
template <class Attempt>
bool insist(const DeviceJob& job, std::uint64_t start, const Attempt& attempt) {
  for (std::uint32_t tries = 1; !attempt(); ++tries) {
    if (tries < 64) continue;
    __nanosleep(128);
    // The mailbox is across the bus, so it is read seldom.
    if (tries % 256 == 0 && (nanoseconds() - start > job.blame.timeout_ns ||
                             protocol::load(&job.mailbox->cancelled) != 0)) {
      return attempt();
    }
  }
  return true;
}

/// A counter has one writer, so nothing comes between the look and the store.
inline bool advance_if(bool may, std::uint32_t* counter) {
  if (may) protocol::store(counter, protocol::load(counter) + 1);
  return may;
}

inline std::uint32_t* word(const DeviceJob& job, std::uint32_t receiver, std::uint32_t sender) {
  return protocol::word(job.pads[receiver], job.ranks, job.blame.channel, sender);
}

inline bool try_put(const DeviceJob& job, std::uint32_t peer) {
  Link* link = job.link;
  if (!link) return protocol::try_put(word(job, peer, job.blame.rank));
  return advance_if(protocol::load(&link->peer_taken) == protocol::load(&link->sent), &link->sent);
}

inline bool try_take(const DeviceJob& job, std::uint32_t peer) {
  Link* link = job.link;
  if (!link) return protocol::try_take(word(job, job.blame.rank, peer));
  return advance_if(protocol::load(&link->peer_sent) != protocol::load(&link->taken), &link->taken);
}

inline void give_up(const DeviceJob& job, std::uint32_t peer) {
  if (job.broken) protocol::store(job.broken, 1);
  Mailbox& mailbox = *job.mailbox;
  if (!protocol::turn(&mailbox.state, Mailbox::kEmpty, Mailbox::kClaimed)) return;
  mailbox.late_rank = peer;
  mailbox.blame = job.blame;
  protocol::store(&mailbox.state, Mailbox::kFull);
  // A program that only replays graphs makes no call that could raise.
  printf("symmem: rank %u gave up waiting for rank %u on signal channel %u\n", job.blame.rank, peer,
         job.blame.channel);
}

}  // namespace symmem::ops::kernel

extern "C" __global__ void symmem_signal(const symmem::ops::DeviceJob job) {
  using namespace symmem::ops;
  if (job.broken) {
    // Such a job has one thread. Going on would let other ranks through the barrier.
    if (job.opening != 0) protocol::store(job.broken, 0);
    if (protocol::load(job.broken) != 0) return;
  }
  const std::uint64_t start = kernel::nanoseconds();
  const bool barrier = job.steps == (DeviceJob::kPut | DeviceJob::kTake);
  for (std::uint32_t step = DeviceJob::kPut; step <= DeviceJob::kTake; ++step) {
    if ((job.steps & step) == 0) continue;
    for (std::uint32_t peer = job.first_peer + threadIdx.x; peer < job.end_peer;
         peer += blockDim.x) {
      if (barrier && peer == job.blame.rank) continue;
      const auto attempt = [&] {
        return step == DeviceJob::kPut ? kernel::try_put(job, peer) : kernel::try_take(job, peer);
      };
      if (kernel::insist(job, start, attempt)) continue;
      // A signal that nobody has taken must not let a latecomer through a barrier that failed here.
      if (barrier && step == DeviceJob::kTake) {
        protocol::try_take(kernel::word(job, peer, job.blame.rank));
      }
      kernel::give_up(job, peer);
    }
  }
}

// How a kernel waits. One that runs out of time reports through the status page instead of
// trapping, which would take the whole CUDA context with it.
#pragma once

#include "nvshmem/primitives.cuh"
#include "nvshmem/status_page.hpp"

namespace symmem::device {

/// For one thread's waits at one barrier or signal. The clock starts when one turns out to be slow.
class Deadline {
 public:
  Deadline(const nvshmem::StatusPage& status_page, std::uint64_t timeout_ns)
      : status_page_(status_page), timeout_ns_(timeout_ns) {}

  /// Repeats `attempt` until it succeeds. False if the time runs out first, or the host cancels.
  template <class Attempt>
  bool retry(const Attempt& attempt) {
#pragma unroll 1
    for (std::uint32_t tries = 1; !attempt(); ++tries) {
      if (tries < 64) continue;
      __nanosleep(128);
      // The status page is across the bus, so it is read seldom.
      if (tries % 256 != 0) continue;
      const std::uint64_t now = nanoseconds();
      if (start_ == 0) start_ = now;
      if (now - start_ > timeout_ns_ || load<Order::relaxed>(&status_page_.cancelled) != 0) {
        return attempt();
      }
    }
    return true;
  }

 private:
  const nvshmem::StatusPage& status_page_;
  const std::uint64_t timeout_ns_;
  std::uint64_t start_ = 0;
};

/// Tells the host of a wait that ran out, unless it has yet to read the last one. Says if it did.
inline bool report_wait(nvshmem::StatusPage& status_page, const nvshmem::WaitInfo& wait,
                        std::uint32_t late_rank) {
  using nvshmem::StatusPage;
  nvshmem::WaitReport& to = wait.group_to_poison != 0 ? status_page.barrier : status_page.signal;
  if (!compare_and_swap(&to.state, StatusPage::kEmpty, StatusPage::kClaimed)) return false;
  to.late_rank = late_rank;
  to.wait = wait;
  store<Order::release>(&to.state, StatusPage::kFull);
  return true;
}

}  // namespace symmem::device

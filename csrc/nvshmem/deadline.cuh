// How a kernel waits, and how it stops the device when it has found a fault.
#pragma once

#include "nvshmem/primitives.cuh"
#include "nvshmem/status_page.hpp"

namespace symmem::device {

/// Limits one thread's waits at one barrier or signal. The clock starts once a wait proves slow.
class Deadline {
 public:
  /// The time is also up once the word at `given_up`, if there is one, is not 0.
  Deadline(const nvshmem::StatusPage& status_page, std::uint64_t timeout_ns,
           const std::uint32_t* given_up = nullptr)
      : status_page_(status_page), timeout_ns_(timeout_ns), given_up_(given_up) {}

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
      if (now - start_ > timeout_ns_ || load<Order::relaxed>(&status_page_.cancelled) != 0 ||
          (given_up_ && load<Order::relaxed>(given_up_) != 0)) {
        return attempt();
      }
    }
    return true;
  }

 private:
  const nvshmem::StatusPage& status_page_;
  const std::uint64_t timeout_ns_;
  const std::uint32_t* const given_up_;
  std::uint64_t start_ = 0;
};

/// Traps, so that no later work of this process runs on the device. Of all threads that come here,
/// the first writes the report, with `fill(report)`.
template <class Fill>
[[noreturn]] __noinline__ void stop(nvshmem::StatusPage& status_page, const Fill& fill) {
  using nvshmem::StatusPage;
  if (compare_and_swap(&status_page.state, StatusPage::kEmpty, StatusPage::kClaimed)) {
    fill(status_page.report);
    store<Order::release>(&status_page.state, StatusPage::kFull);
  }
  // A trap ends every thread, so none may trap while the report is being written.
  while (load<Order::acquire>(&status_page.state) != StatusPage::kFull) __nanosleep(128);
  trap();
}

/// Stops the device because a wait on a signal or a flag has timed out.
[[noreturn]] inline void stop_waiting(nvshmem::StatusPage& status_page,
                                      const nvshmem::WaitInfo& wait, std::uint32_t late_rank) {
  stop(status_page, [&](nvshmem::FaultReport& report) {
    report.fault = nvshmem::FaultReport::Fault::wait_timed_out;
    report.wait = wait;
    report.late_rank = late_rank;
  });
}

}  // namespace symmem::device

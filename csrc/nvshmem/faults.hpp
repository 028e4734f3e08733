// The host's side of a fault that a kernel has found.
//
// The kernel writes a report and traps, so nothing that was queued behind it runs. CUDA can then
// say only that a launch failed, and a program may never call symmem again. So a thread prints the
// report as soon as it appears, and an exit handler keeps the process from claiming success.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "core/error.hpp"
#include "core/process.hpp"
#include "nvshmem/status_page.hpp"

namespace symmem::nvshmem {

/// Watches one device's status page. The object lasts until the process exits. Thread-safe.
class Faults {
 public:
  /// Names a rank of the world that is known to have ended. `only_failed` passes over those that
  /// have exited with status 0 or finalized.
  using FindDead = std::function<std::optional<int>(bool only_failed)>;

  /// Starts a thread that polls `page` until `stop_watching`.
  static std::shared_ptr<Faults> watch(StatusPage& page);

  explicit Faults(StatusPage& page) noexcept : page_(&page) {}

  /// Takes a last look at the page, which may then be freed.
  void stop_watching() noexcept;

  /// Throws the fault, if there has been one.
  void check();

  /// Takes `error` as the fault, unless a kernel has reported one. Another library's kernel, or an
  /// assertion in Triton's, stops the device with no report.
  void record(const Error& error);

  /// `dead_rank` calls `find_dead` until that names a rank, and then remembers the answer.
  void set_find_dead(FindDead find_dead);
  [[nodiscard]] std::optional<int> dead_rank();
  /// Names a rank that has failed. One that has finished has sent all that its peers wait for.
  [[nodiscard]] std::optional<int> failed_rank();

 private:
  static void at_exit(int status, void* faults);

  // These three need the mutex.
  void poll();
  void announce(const Error& fault);
  std::optional<int> look_for_dead();

  ForkGuard fork_guard_;
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable stopped_;
  StatusPage* page_;
  FindDead find_dead_;
  std::optional<int> dead_;
  std::optional<Error> fault_;
};

}  // namespace symmem::nvshmem

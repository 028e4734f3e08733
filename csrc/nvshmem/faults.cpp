#include "nvshmem/faults.hpp"

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "nvshmem/call_info.hpp"

namespace symmem::nvshmem {
namespace {

constexpr std::chrono::milliseconds kPollInterval{100};
constexpr std::string_view kStopped =
    "\nsymmem has stopped this GPU, so that nothing is computed from a wrong result. This process "
    "can no longer use CUDA: restart the job.";

std::string text_of_difference(const FaultReport& report) {
  std::map<std::string, std::vector<int>> ranks_by_call;
  for (const FaultReport::Account& account :
       std::span(std::data(report.accounts), report.account_count))
    ranks_by_call[text_of_call(account.call)].push_back(static_cast<int>(account.rank));
  return cat("ranks made different calls on CUDA, rank ", report.collective.rank, " at ",
             report.collective.site, ":", lines_by_rank(ranks_by_call));
}

/// `cancelled` says that the host cut the wait short.
std::string text_of_timeout(const FaultReport& report, bool cancelled) {
  const auto limit = [&](const char* preposition, std::uint64_t nanoseconds) {
    if (cancelled) return std::string("when symmem ended the wait");
    return cat(preposition, " ", static_cast<double>(nanoseconds) / 1e9, " s");
  };
  if (report.fault != FaultReport::Fault::wait_timed_out) {
    const CollectiveInfo& collective = report.collective;
    return cat(text_of_call(collective.call), " at ", collective.site, " failed on rank ",
               collective.rank, ": rank ", report.late_rank, " did not join ",
               report.fault == FaultReport::Fault::timed_out
                   ? limit("within", collective.timeout_ns)
                   : "within a peer's timeout");
  }
  const WaitInfo& wait = report.wait;
  const std::string where = cat(" at ", wait.site, " failed on rank ", wait.rank, ": ");
  if (!wait.comparison) {
    return cat(wait.call, "(channel ", wait.channel, ")", where, "rank ", report.late_rank,
               " did not answer ", limit("within", wait.timeout_ns));
  }
  return cat(wait.call, "(", wait.comparison, " ", number_text(wait.value, wait.is_signed), ")",
             where, "the flag was still ", number_text(wait.seen, wait.is_signed), " ",
             limit("after", wait.timeout_ns));
}

Error error_of(const FaultReport& report, bool cancelled, std::optional<int> dead) {
  if (report.fault == FaultReport::Fault::calls_differ)
    return Error(ErrorKind::asymmetry, text_of_difference(report), kStopped);
  if (report.fault == FaultReport::Fault::splits)
    return error_for(report.splits, cat(" at ", report.collective.site), kStopped);
  return Error(
      dead ? ErrorKind::peer_lost : ErrorKind::peer_timeout, text_of_timeout(report, cancelled),
      dead ? cat(", and rank ", *dead, " of the world has exited") : " (timeout)", kStopped);
}

}  // namespace

std::shared_ptr<Faults> Faults::watch(StatusPage& page) {
  auto faults = std::make_shared<Faults>(page);
  // Exit handlers run in reverse order, so ours runs before CUDA's, which may unmap the page.
  ::on_exit(at_exit, new std::shared_ptr(faults));
  std::thread([faults] {
    std::unique_lock lock(faults->mutex_);
    while (faults->page_ && !faults->fault_) {
      faults->stopped_.wait_for(lock, kPollInterval);
      faults->poll();
    }
  }).detach();
  return faults;
}

void Faults::at_exit(int status, void* faults) {
  Faults& self = **static_cast<std::shared_ptr<Faults>*>(faults);
  if (self.fork_guard_.inherited()) return;
  self.stop_watching();
  if (!self.fault_ || status % 256 != 0) return;
  std::fputs("symmem: exiting with status 1, because of the fault on the GPU\n", stderr);
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

void Faults::stop_watching() noexcept {
  if (fork_guard_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  poll();
  page_ = nullptr;
  stopped_.notify_all();
}

void Faults::check() {
  if (fork_guard_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  poll();
  if (fault_) throw Error(*fault_);
}

void Faults::record(const Error& error) {
  const std::scoped_lock lock(mutex_);
  poll();
  if (!fault_) announce(error);
}

void Faults::set_find_dead(FindDead find_dead) {
  const std::scoped_lock lock(mutex_);
  find_dead_ = std::move(find_dead);
}

std::optional<int> Faults::dead_rank() {
  const std::scoped_lock lock(mutex_);
  return look_for_dead();
}

std::optional<int> Faults::failed_rank() {
  const std::scoped_lock lock(mutex_);
  const std::optional<int> failed = find_dead_ ? find_dead_(/*only_failed=*/true) : std::nullopt;
  if (failed) dead_ = failed;
  return failed;
}

std::optional<int> Faults::look_for_dead() {
  if (!dead_ && find_dead_) dead_ = find_dead_(/*only_failed=*/false);
  return dead_;
}

void Faults::poll() {
  if (!page_ || fault_) return;
  // Acquire pairs with the kernel's release of the report.
  if (std::atomic_ref(page_->state).load(std::memory_order_acquire) != StatusPage::kFull) return;
  const bool cancelled = std::atomic_ref(page_->cancelled).load(std::memory_order_relaxed) != 0;
  announce(error_of(page_->report, cancelled, look_for_dead()));
}

void Faults::announce(const Error& fault) {
  fault_ = fault;
  std::fputs(cat("symmem: ", fault.what(), "\n").c_str(), stderr);
}

}  // namespace symmem::nvshmem

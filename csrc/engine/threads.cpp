#include "engine/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <thread>

#include "core/process.hpp"

namespace symmem::engine {
namespace {

class TaskPool {
 public:
  /// The pool is never destroyed. A forked child abandons its parent's, whose threads are gone.
  static TaskPool& of_this_process() {
    static constinit TaskPool* current = nullptr;
    const std::scoped_lock lock(fork_mutex());
    if (!current || current->fork_guard_.inherited()) current = new TaskPool;
    return *current;
  }

  void run(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    if (idle_ != 0) return wanted_.notify_one();
    // The busy threads may be waiting for this very task.
    if (!reinforce()) run_next(lock);
  }

  void wait(Seconds limit) {
    std::unique_lock lock(mutex_);
    drained_.wait_for(lock, limit, [this] { return tasks_.empty() && running_ == 0; });
  }

 private:
  static constexpr std::size_t kUsualThreads = 8;
  static constexpr std::chrono::milliseconds kStuckAfter{50};
  static constexpr std::chrono::seconds kLinger{1};

  /// Makes sure that waiting tasks will get a thread. Returns false if none can be started.
  bool reinforce() {
    if (threads_ < kUsualThreads) return add_thread();
    if (!watching_) watching_ = start_thread([this] { watch(); });
    return watching_;
  }

  bool add_thread() {
    if (!start_thread([this] { serve(); })) return false;
    ++threads_;
    ++idle_;
    return true;
  }

  /// Beyond the usual number, threads are added only while no task gets started at all.
  void watch() {
    std::unique_lock lock(mutex_);
    while (!tasks_.empty()) {
      const std::uint64_t before = started_;
      lock.unlock();
      std::this_thread::sleep_for(kStuckAfter);
      lock.lock();
      if (started_ != before || idle_ != 0) continue;
      for (std::size_t wanted = std::min(threads_ + 1, tasks_.size()); wanted != 0; --wanted)
        add_thread();
    }
    watching_ = false;
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (wanted_.wait_for(lock, kLinger, [this] { return !tasks_.empty(); })) {
      if (--idle_ == 0 && tasks_.size() > 1) reinforce();
      run_next(lock);
      ++idle_;
    }
    --idle_;
    --threads_;
  }

  void run_next(std::unique_lock<std::mutex>& lock) {
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    ++started_;
    ++running_;
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    --running_;
    drained_.notify_all();
  }

  ForkGuard fork_guard_;
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable wanted_;
  std::condition_variable drained_;
  std::deque<std::function<void()>> tasks_;
  std::size_t threads_ = 0;
  std::size_t idle_ = 0;  // Threads that are waiting for a task, or are about to.
  std::size_t running_ = 0;
  std::uint64_t started_ = 0;
  bool watching_ = false;
};

}  // namespace

bool start_thread(std::function<void()> work) noexcept {
  // A new thread inherits the mask, so Ctrl-C is left to interrupt a thread that can act on it.
  sigset_t all;
  sigset_t previous;
  ::sigfillset(&all);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}) ::sigdelset(&all, fault);
  ::pthread_sigmask(SIG_SETMASK, &all, &previous);
  bool started = true;
  try {
    std::thread thread(std::move(work));
    ::pthread_setname_np(thread.native_handle(), "symmem-engine");
    thread.detach();
  } catch (const std::exception&) {
    started = false;
  }
  ::pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return started;
}

void run_elsewhere(std::function<void()> task) noexcept {
  TaskPool::of_this_process().run(std::move(task));
}

void wait_for_tasks(Seconds limit) { TaskPool::of_this_process().wait(limit); }

}  // namespace symmem::engine

// A Journal that every heap reports to.
#pragma once

#include <map>
#include <mutex>

#include "core/caller.hpp"
#include "core/journal.hpp"
#include "core/process.hpp"
#include "core/stats.hpp"

namespace symmem {

/// While no Watch is open, no observer is installed and allocation pays nothing. A forked child
/// finds the Watches that it inherited closed and empty. Thread-safe.
class Watch {
 public:
  explicit Watch(std::size_t capacity);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { close(); }

  /// Sets a heap's starting figures, which must have been read after this Watch was made. It does
  /// nothing if the heap has reported a change since, because that is newer.
  void seed(const std::string& device, const Stats& stats);

  /// Calls `edit` with the journal, unless the Watch is closed. `edit` must not touch a heap.
  template <class Edit>
  void edit(const Edit& edit) {
    if (fork_guard_.inherited()) return;
    const std::lock_guard lock(mutex_);
    if (!closed_at_) edit(journal_);
  }

  void close() noexcept;

  /// Returns what has happened up to now, or up to `close` if that has been called.
  [[nodiscard]] Summary summary() const;

 private:
  class Hub;
  struct Figures {
    std::size_t active = 0;
    std::size_t reserved = 0;
  };

  void changed(const std::string& device, const Allocation& allocation, const Stats& stats);
  void add_up_devices();

  ForkGuard fork_guard_;
  Hub& hub_;
  mutable std::mutex mutex_;  // It is taken after a heap's mutex and the hub's, never before.
  Journal journal_;
  std::map<std::string, Figures> devices_;
  std::optional<Clock::time_point> closed_at_;
};

}  // namespace symmem

// Every system call of the host back end.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "core/caller.hpp"

namespace symmem::host {

class Descriptor {
 public:
  Descriptor() noexcept = default;
  explicit Descriptor(int fd) noexcept : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  static Descriptor duplicate(int fd);
  [[nodiscard]] int get() const noexcept { return fd_; }

 private:
  int fd_ = -1;
};

/// Anonymous shared memory: it has no name to leave behind, and pages only where it was touched.
class SharedFile {
 public:
  explicit SharedFile(Descriptor descriptor);
  static SharedFile create(const char* label, std::size_t size);

  [[nodiscard]] int fd() const noexcept { return descriptor_.get(); }
  [[nodiscard]] std::size_t size() const noexcept;
  void grow_to(std::size_t size) const;

  /// Gives a range its pages now, so that touching it cannot fail.
  void commit(std::size_t offset, std::size_t size) const;

  /// Returns a range's pages to the kernel. It reads as zeros afterwards, in every process.
  void discard(std::size_t offset, std::size_t size) const noexcept;

  /// Finds the first run of pages that the file has between two offsets. If there is none, it
  /// returns `end` twice.
  [[nodiscard]] std::pair<std::size_t, std::size_t> next_pages(std::size_t begin,
                                                               std::size_t end) const noexcept;

  /// Opens the file again, as a new open file description. Its locks conflict with every other's,
  /// and the kernel drops them when the last descriptor or mapping made from it has gone.
  [[nodiscard]] SharedFile reopen() const;

  /// Locks a range for this description. False if another's lock is in the way.
  enum class Lock : std::uint8_t { shared, exclusive };
  [[nodiscard]] bool try_lock(Lock kind, std::size_t offset, std::size_t size) const;

  /// Whether another description has a lock in the range. True if the kernel does not say.
  [[nodiscard]] bool locked(std::size_t offset, std::size_t size) const noexcept;

 private:
  Descriptor descriptor_;
  std::uint64_t inode_;
  // A lazy static is unsafe here: a fork during its first use would leave the child deadlocked.
  bool may_be_committed_;
};

/// A range of a SharedFile, mapped.
class MappedRange {
 public:
  MappedRange(const SharedFile& file, std::size_t offset, std::size_t size);
  MappedRange(const MappedRange&) = delete;
  MappedRange& operator=(const MappedRange&) = delete;
  ~MappedRange();

  [[nodiscard]] std::byte* base() const noexcept { return base_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// Maps the part that begins `within` bytes into the range to another offset of the file.
  void redirect(std::size_t within, std::size_t size, const SharedFile& file,
                std::size_t offset) const;

 private:
  std::byte* base_;
  std::size_t size_;
};

/// A pipe whose writing end only this process holds, so that it breaks when the process ends,
/// however that happens. Unlike a pid, it cannot be reused and means the same in every namespace.
/// A forked child closes its copy at once, so it never hides the parent's death.
class LivenessPipe {
 public:
  LivenessPipe();
  LivenessPipe(const LivenessPipe&) = delete;
  LivenessPipe& operator=(const LivenessPipe&) = delete;
  ~LivenessPipe();

  /// Peers poll this end, which hangs up when the process ends.
  [[nodiscard]] int read_end() const noexcept { return read_end_.get(); }
  static bool broken(int read_end) noexcept { return any_broken({&read_end, 1}); }
  static bool any_broken(std::span<const int> read_ends) noexcept;

 private:
  Descriptor read_end_;
  int write_end_ = -1;
};

/// Memory of another process, which need not be shared.
struct ForeignMemory {
  /// The pid that the process sees. In another pid namespace it names some other process.
  std::uint64_t pid;
  /// The address of a random word in that process, by which a reader tells that the pid is right.
  std::uint64_t token_address;
  std::uint64_t address;

  static ForeignMemory of(const std::byte* data, const void* token) noexcept;

  /// Has the kernel copy the memory. False if that is not allowed, or if the token differs. The
  /// token is read last, so an owner that changes it before reusing the memory spoils no copy
  /// unnoticed.
  [[nodiscard]] bool read(std::span<std::byte> to, std::uint64_t token) const noexcept;
};

/// Sleeps while `word`, which may be in shared memory, equals `expected`; a signal ends it early.
void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, Seconds limit) noexcept;
void futex_wake_all(std::atomic<std::uint32_t>& word) noexcept;

int process_id() noexcept;
std::size_t page_size() noexcept;
std::uint64_t random_word();

/// The bytes of memory and swap that the kernel could provide now.
std::size_t available_memory();

/// Whether `ulimit -v` is set.
bool address_space_is_limited() noexcept;

/// Whether the kernel refuses to overcommit. It then charges shared pages when they are first
/// touched, and answers a shortage with SIGBUS.
bool overcommit_is_off();

}  // namespace symmem::host

#include "host/os.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <fstream>
#include <limits>
#include <random>
#include <system_error>

#include "core/error.hpp"
#include "core/process.hpp"

namespace symmem::host {
namespace {

template <class... Parts>
[[noreturn]] void fail(const Parts&... action) {
  const int code = errno;
  const bool memory = code == ENOMEM || code == ENOSPC || code == EFBIG;
  throw Error(memory ? ErrorKind::out_of_memory : ErrorKind::backend_unavailable, "cannot ",
              action..., ": ", std::system_category().message(code),
              code == EMFILE ? " (see ulimit -n)" : "");
}

std::uint64_t inode_of(const Descriptor& descriptor) noexcept {
  struct stat status{};
  return ::fstat(descriptor.get(), &status) == 0 ? status.st_ino : 0;
}

struct flock range_lock(short type, std::size_t offset, std::size_t size) noexcept {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(offset);
  lock.l_len = static_cast<off_t>(size);
  return lock;
}

}  // namespace

Descriptor::~Descriptor() {
  if (fd_ >= 0) ::close(fd_);
}

Descriptor Descriptor::duplicate(int fd) {
  const int copy = ::fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) fail("duplicate a descriptor");
  return Descriptor(copy);
}

SharedFile::SharedFile(Descriptor descriptor)
    : descriptor_(std::move(descriptor)),
      inode_(inode_of(descriptor_)),
      may_be_committed_(overcommit_is_off()) {}

SharedFile SharedFile::create(const char* label, std::size_t size) {
  const int fd = ::memfd_create(label, MFD_CLOEXEC);
  if (fd < 0) fail("create shared memory");
  SharedFile file{Descriptor(fd)};
  file.grow_to(size);
  return file;
}

std::size_t SharedFile::size() const noexcept {
  struct stat status{};
  return ::fstat(fd(), &status) == 0 ? static_cast<std::size_t>(status.st_size) : 0;
}

void SharedFile::grow_to(std::size_t size) const {
  // Past this limit the kernel would also send SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
    throw Error(ErrorKind::out_of_memory, "shared memory would grow to ", bytes_text(size),
                ", past the limit on file sizes (see ulimit -f)");
  }
  if (::ftruncate(fd(), static_cast<off_t>(size)) != 0)
    fail("grow shared memory to ", bytes_text(size));
}

void SharedFile::commit(std::size_t offset, std::size_t size) const {
  while (::fallocate(fd(), 0, static_cast<off_t>(offset), static_cast<off_t>(size)) != 0) {
    if (errno != EINTR) fail("commit ", bytes_text(size));
  }
}

void SharedFile::discard(std::size_t offset, std::size_t size) const noexcept {
  // Skip a range that was never written. SEEK_DATA finds that out in a quarter of the time of an
  // empty hole punch, and takes no lock that other ranks want. It does not see pages that were
  // committed but not written, so it is not used where there may be some.
  if (!may_be_committed_) {
    const off_t data = ::lseek(fd(), static_cast<off_t>(offset), SEEK_DATA);
    const bool unwritten = data < 0 ? errno == ENXIO : std::cmp_greater_equal(data, offset + size);
    if (unwritten) return;
  }
  while (::fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                     static_cast<off_t>(size)) != 0 &&
         errno == EINTR) {
  }
}

std::pair<std::size_t, std::size_t> SharedFile::next_pages(std::size_t begin,
                                                           std::size_t end) const noexcept {
  const off_t data = ::lseek(fd(), static_cast<off_t>(begin), SEEK_DATA);
  if (data < 0) return {errno == ENXIO ? end : begin, end};
  // A failure gives -1, which as a size lies past any end.
  const auto hole = static_cast<std::size_t>(::lseek(fd(), data, SEEK_HOLE));
  return {std::min(static_cast<std::size_t>(data), end), std::min(hole, end)};
}

SharedFile SharedFile::reopen() const {
  // A daemon closes the descriptors that it inherits, and their numbers are then used again.
  if (inode_of(descriptor_) != inode_)
    throw Error(ErrorKind::backend_unavailable, "this process has closed symmem's descriptors");
  const int again = ::open(cat("/proc/self/fd/", fd()).c_str(), O_RDWR | O_CLOEXEC);
  if (again < 0) fail("open shared memory");
  return SharedFile(Descriptor(again));
}

bool SharedFile::try_lock(Lock kind, std::size_t offset, std::size_t size) const {
  struct flock lock = range_lock(kind == Lock::shared ? F_RDLCK : F_WRLCK, offset, size);
  if (::fcntl(fd(), F_OFD_SETLK, &lock) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) fail("lock shared memory");
  return false;
}

bool SharedFile::locked(std::size_t offset, std::size_t size) const noexcept {
  struct flock lock = range_lock(F_WRLCK, offset, size);
  return ::fcntl(fd(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

MappedRange::MappedRange(const SharedFile& file, std::size_t offset, std::size_t size)
    : base_(static_cast<std::byte*>(::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED,
                                           file.fd(), static_cast<off_t>(offset)))),
      size_(size) {
  if (base_ == MAP_FAILED) fail("map ", bytes_text(size), " (see ulimit -v)");
}

MappedRange::~MappedRange() { ::munmap(base_, size_); }

void MappedRange::redirect(std::size_t within, std::size_t size, const SharedFile& file,
                           std::size_t offset) const {
  if (::mmap(base_ + within, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.fd(),
             static_cast<off_t>(offset)) == MAP_FAILED) {
    fail("map ", bytes_text(size), " (see vm.max_map_count)");
  }
}

LivenessPipe::LivenessPipe() {
  const std::scoped_lock lock(fork_mutex());
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail("create a pipe");
  read_end_ = Descriptor(ends[0]);
  write_end_ = ends[1];
  close_on_fork(&write_end_);
}

LivenessPipe::~LivenessPipe() {
  const std::scoped_lock lock(fork_mutex());
  keep_on_fork(&write_end_);
  if (write_end_ >= 0) ::close(write_end_);
}

bool LivenessPipe::any_broken(std::span<const int> read_ends) noexcept {
  std::array<pollfd, 16> batch{};
  while (!read_ends.empty()) {
    const std::size_t count = std::min(read_ends.size(), batch.size());
    for (std::size_t i = 0; i < count; ++i) batch[i] = {read_ends[i], 0, 0};
    const auto hung_up = [](const pollfd& polled) { return (polled.revents & POLLHUP) != 0; };
    if (::poll(batch.data(), count, 0) > 0 && std::ranges::any_of(batch, hung_up)) return true;
    read_ends = read_ends.subspan(count);
  }
  return false;
}

ForeignMemory ForeignMemory::of(const std::byte* data, const void* token) noexcept {
  return {static_cast<std::uint64_t>(::getpid()), reinterpret_cast<std::uintptr_t>(token),
          reinterpret_cast<std::uintptr_t>(data)};
}

bool ForeignMemory::read(std::span<std::byte> to, std::uint64_t token) const noexcept {
  constexpr std::size_t kMostAtOnce = std::size_t{1} << 30U;
  for (std::size_t at = 0; at < to.size(); at += kMostAtOnce) {
    const std::size_t length = std::min(kMostAtOnce, to.size() - at);
    std::uint64_t found = ~token;
    const std::array<iovec, 2> ours{{{&to[at], length}, {&found, sizeof found}}};
    const std::array<iovec, 2> theirs{{{reinterpret_cast<void*>(address + at), length},
                                       {reinterpret_cast<void*>(token_address), sizeof found}}};
    const ssize_t count =
        ::process_vm_readv(static_cast<pid_t>(pid), ours.data(), 2, theirs.data(), 2, 0);
    if (std::cmp_not_equal(count, sizeof found + length) || found != token) return false;
  }
  return true;
}

void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, Seconds limit) noexcept {
  const auto nanoseconds = std::chrono::duration_cast<std::chrono::nanoseconds>(limit).count();
  const timespec span{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, expected, &span, nullptr, 0);
}

void futex_wake_all(std::atomic<std::uint32_t>& word) noexcept {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

int process_id() noexcept { return ::getpid(); }

std::size_t page_size() noexcept { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

std::uint64_t random_word() {
  std::random_device source;
  return std::uint64_t{source()} << 32U | source();
}

std::size_t available_memory() {
  std::ifstream meminfo("/proc/meminfo");
  std::size_t available = 0;
  std::string name;
  for (std::size_t kibibytes = 0; meminfo >> name >> kibibytes;
       meminfo.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (name == "MemAvailable:" || name == "SwapFree:") available += kibibytes * 1024;
  }
  return name.empty() ? std::numeric_limits<std::size_t>::max() : available;
}

bool address_space_is_limited() noexcept {
  rlimit limit{};
  return ::getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

bool overcommit_is_off() {
  int policy = 0;
  std::ifstream("/proc/sys/vm/overcommit_memory") >> policy;
  return policy == 2;
}

}  // namespace symmem::host

// The collective kernels' own source, with every rank's grid as threads of this process, so that
// ThreadSanitizer sees all accesses under the kernel's own memory orders.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <numeric>
#include <tuple>
#include <utility>

#include "check.hpp"
#include "support/cuda_on_threads.hpp"
// After what CUDA gives it.
#include "collectives/cuda/kernels.cu"
#include "collectives/cuda/rows_kernels.cu"

namespace symmem::test {
namespace {

using collectives::cuda::Job;
using collectives::cuda::Kind;
using device::Order;

constexpr const char* kRemoved = "SYMMEM_TEST_REMOVED_ORDER";
constexpr std::uint32_t kRanks = 3;
constexpr std::size_t kLongest = 9001;    // Elements in a piece: too many for one shot.
constexpr std::uint32_t kStrip = 10'000;  // So that a staged call has several.

struct Gpu {
  // Zeroed pages that are touched only where they are used.
  std::unique_ptr<nvshmem::Workspace, decltype(&std::free)> memory{
      static_cast<nvshmem::Workspace*>(std::calloc(2, sizeof(nvshmem::Workspace))), std::free};
  nvshmem::StatusPage status_page{};
  std::vector<std::uint32_t> input = std::vector<std::uint32_t>(kRanks * kLongest);
  std::vector<std::uint32_t> output = input;

  [[nodiscard]] nvshmem::Workspace* workspace() const {
    const std::size_t past =
        reinterpret_cast<std::uintptr_t>(memory.get()) % alignof(nvshmem::Workspace);
    return reinterpret_cast<nvshmem::Workspace*>(reinterpret_cast<std::byte*>(memory.get()) +
                                                 alignof(nvshmem::Workspace) - past);
  }
};

std::uint32_t value_of(std::size_t call, std::size_t rank, std::size_t at) {
  return static_cast<std::uint32_t>((call * 1000003) + (rank * 100003) + at);
}

std::uint32_t expected(Kind kind, std::size_t call, std::size_t rank, std::size_t piece,
                       std::size_t at) {
  const auto sum = [&](std::size_t of) {
    return value_of(call, 0, of) + value_of(call, 1, of) + value_of(call, 2, of);
  };
  switch (kind) {
    case Kind::all_reduce:
      return sum(at);
    case Kind::broadcast:
      return value_of(call, 1, at);
    case Kind::all_gather:
      return value_of(call, at / piece, at % piece);
    case Kind::reduce_scatter:
      return sum((rank * piece) + at);
    default:
      return value_of(call, at / piece, (rank * piece) + (at % piece));
  }
}

/// Between kernels, a rank writes its input and reads its output with no synchronization of its
/// own.
bool run_call(std::vector<Gpu>& gpus, std::uint32_t rank, std::size_t call, Kind kind,
              std::size_t piece, std::uint32_t serial, std::uint32_t strip = kStrip) {
  Gpu& gpu = gpus[rank];
  const bool in_place = kind == Kind::all_reduce || kind == Kind::broadcast;
  const bool gathers = kind == Kind::all_gather || kind == Kind::all_to_all;
  std::iota(gpu.input.data(), gpu.input.data() + (kRanks * piece), value_of(call, rank, 0));
  std::uint32_t* const out = (in_place ? gpu.input : gpu.output).data();
  Job job{{{"", 60'000'000'000, {{call + 1}}, rank}, kRanks, &gpu.status_page},
          kind,
          collectives::Scalar::u32,
          collectives::Reduction::sum,
          1,
          piece * sizeof *out,
          reinterpret_cast<std::byte*>(gpu.input.data()),
          serial,
          strip,
          {},
          {},
          {}};
  for (std::uint32_t peer = 0; peer < kRanks; ++peer) {
    job.outputs[peer] = reinterpret_cast<std::byte*>(out + (gathers ? peer * piece : 0));
    job.workspaces[peer] = gpus[peer].workspace();
  }
  cuda_on_threads::run_grid(2 + (rank % 2), 2, [&] { symmem_collective(job); });
  for (std::size_t at = 0; at < piece * (gathers ? kRanks : 1); ++at) {
    if (out[at] != expected(kind, call, rank, piece, at)) return false;
  }
  return true;
}

/// The same for all_to_all_v.
bool run_rows(std::vector<Gpu>& gpus, std::uint32_t rank, std::size_t call, std::uint32_t serial) {
  const auto rows = [call](std::size_t sender, std::size_t receiver) {
    return 100 * ((call + sender + (2 * receiver)) % 4);
  };
  Gpu& gpu = gpus[rank];
  std::array<std::int64_t, kRanks> splits{};
  std::array<std::int64_t, kRanks> received{};
  std::iota(gpu.input.data(), gpu.input.data() + 900, value_of(call, rank, 0));
  collectives::cuda::RowsJob rows_job{
      {},
      {{reinterpret_cast<std::byte*>(gpu.input.data()), 900, true},
       {reinterpret_cast<std::byte*>(gpu.output.data()), 900, false},
       sizeof(std::uint32_t),
       splits.data(),
       received.data()}};
  Job& job = rows_job.job;
  job.origin = {{"", 60'000'000'000, {{call + 1}}, rank}, kRanks, &gpu.status_page};
  job.serial = serial;
  job.strip = 1024;
  for (std::uint32_t peer = 0; peer < kRanks; ++peer) {
    splits[peer] = static_cast<std::int64_t>(rows(rank, peer));
    job.workspaces[peer] = gpus[peer].workspace();
  }
  cuda_on_threads::run_grid(2 + (rank % 2), 2, [&] { symmem_rows(rows_job); });
  const std::uint32_t* next = gpu.output.data();
  for (std::size_t sender = 0; sender < kRanks; ++sender) {
    std::size_t start = 0;
    for (std::size_t earlier = 0; earlier < rank; ++earlier) start += rows(sender, earlier);
    for (std::size_t at = 0; at < rows(sender, rank); ++at) {
      if (*next++ != value_of(call, sender, start + at)) return false;
    }
  }
  return next == gpu.output.data() + std::reduce(received.begin(), received.end());
}

TEST(cuda_collectives_are_free_of_races) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (const char* order = std::getenv(kRemoved))
    cuda_on_threads::removed = static_cast<Order>(std::atoi(order));
  std::vector<Gpu> gpus(kRanks);
  std::atomic<int> wrong{0};
  {
    std::vector<std::jthread> ranks;
    for (std::uint32_t rank = 0; rank < kRanks; ++rank) {
      ranks.emplace_back([&, rank] {
        std::size_t call = 0;
        // One-shot, direct, staged, and staged with only some ranks knowing that beforehand.
        for (const auto& [piece, serial] : {std::pair<std::size_t, std::uint32_t>{37, 1},
                                            {kLongest, 1},
                                            {kLongest, 0},
                                            {kLongest, rank},
                                            {5, 0}}) {
          for (const Kind kind : {Kind::all_reduce, Kind::broadcast, Kind::all_gather,
                                  Kind::reduce_scatter, Kind::all_to_all}) {
            if (!run_call(gpus, rank, call++, kind, piece, serial)) ++wrong;
          }
          for (int again = 0; again < 3; ++again) {
            if (!run_rows(gpus, rank, call++, serial)) ++wrong;
          }
        }
      });
    }
  }
  CHECK(wrong == 0);
}

TEST(cuda_shares_and_staged_rows_start_on_lines) {
  for (std::uint32_t ranks = 1; ranks <= nvshmem::kMostMappedRanks; ++ranks) {
    for (const std::size_t room :
         {nvshmem::Lane::kOutboxBytes, nvshmem::Workspace::kStagingBytes}) {
      const std::size_t width = collectives::cuda::row_width(room, ranks);
      CHECK(collectives::cuda::share_of(room + 4, ranks / 2, ranks).at % 128 == 0);
      CHECK(width % 128 == 0 && width >= collectives::cuda::share_of(room, 0, ranks).size);
      CHECK(ranks * (width + 128) <= room + nvshmem::kRowSlackBytes);
    }
  }
}

/// A strip costs one barrier. An all_reduce has two more, and any other call one.
TEST(cuda_strips_are_staged_while_others_are_exchanged) {
  for (const auto& [kind, strip, barriers] :
       {std::tuple<Kind, std::uint32_t, std::uint32_t>{Kind::all_reduce, 4 * kLongest, 3},
        {Kind::all_reduce, kStrip, 4 + 2},
        {Kind::all_gather, kStrip, 4 + 1}}) {
    std::vector<Gpu> gpus(kRanks);
    std::atomic<int> wrong{0};
    {
      std::vector<std::jthread> ranks;
      for (std::uint32_t rank = 0; rank < kRanks; ++rank)
        ranks.emplace_back(
            [&, rank] { wrong += run_call(gpus, rank, 0, kind, kLongest, 0, strip) ? 0 : 1; });
    }
    CHECK(wrong == 0 && gpus[0].workspace()->lanes[0].barriers == barriers);
  }
}

#ifdef __SANITIZE_THREAD__
// In the first test, each of the three orders is used by one line of protocol.cuh.
TEST(removing_any_fence_from_the_cuda_protocol_is_a_race) {
  for (const Order order : {Order::acquire, Order::release, Order::acq_rel}) {
    std::array<std::string, 4> words{"/proc/self/exe", "cuda_collectives_are_free_of_races",
                                     cat(kRemoved, "=", static_cast<int>(order)),
                                     "TSAN_OPTIONS=halt_on_error=1 exitcode=66 symbolize=0"};
    const std::array<char*, 3> arguments{words[0].data(), words[1].data()};
    const std::array<char*, 3> environment{words[2].data(), words[3].data()};
    posix_spawn_file_actions_t quiet;
    posix_spawn_file_actions_init(&quiet);
    posix_spawn_file_actions_addopen(&quiet, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t child = 0;
    int status = 0;
    CHECK(posix_spawn(&child, arguments[0], &quiet, nullptr, arguments.data(),
                      environment.data()) == 0);
    posix_spawn_file_actions_destroy(&quiet);
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 66);
  }
}
#endif

}  // namespace
}  // namespace symmem::test

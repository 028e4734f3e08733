// How the collective kernels of a group's ranks meet.
#pragma once

#include "collectives/cuda/job.hpp"
#include "nvshmem/deadline.cuh"

namespace symmem::collectives::cuda {

using device::Order;
using nvshmem::CallInfo;
using nvshmem::FaultReport;
using nvshmem::Lane;
using nvshmem::Post;

inline bool operator==(const CallInfo& one, const CallInfo& other) {
  std::uint64_t differing = 0;
  for (std::size_t at = 0; at < sizeof one.words / sizeof one.words[0]; ++at)
    differing |= one.words[at] ^ other.words[at];
  return differing == 0;
}

inline Lane& lane_of(const Job& job, std::uint32_t rank) {
  return job.workspaces[rank]->lanes[job.lanes[rank]];
}

/// Stops the device. `fill(report)` adds the fault's details.
template <class Fill>
[[noreturn]] void stop(const JobOrigin& origin, FaultReport::Fault fault, const Fill& fill) {
  device::stop(*origin.status_page, [&](FaultReport& report) {
    report.fault = fault;
    report.collective = origin;
    fill(report);
  });
}

/// The barriers of one job. Each is among all blocks of all ranks: the last of a rank's blocks to
/// arrive posts to every member, and every block waits for all posts. So ranks need not have
/// launched equal grids, as they have not if their calls differ.
///
/// All threads of a block must make the same calls. A barrier that fails stops the device.
class GroupBarrier {
 public:
  explicit GroupBarrier(const Job& job) : job_(job), origin_(job.origin) {
    if (threadIdx.x == 0) shared_.barriers = lane_of(job_, origin_.rank).barriers;
    __syncthreads();
    barriers_ = shared_.barriers;
  }

  /// The parity of the job's first barrier. It is right only until that barrier.
  std::uint32_t parity() const { return (barriers_ + 1) % 2; }

  /// The first barrier, which compares the calls. `visit(rank, post)` runs in one thread of each
  /// block. Says whether all ranks have passed the same serial.
  template <class Visit>
  bool compare(const Visit& visit) {
    barrier(job_, ++barriers_, /*first=*/true);
    const Post* const posts = lane_of(job_, origin_.rank).posts[barriers_ % 2];
    bool calls_differ = false;
    bool serials_differ = false;
#pragma unroll 1
    for (std::uint32_t rank = threadIdx.x; rank < origin_.ranks; rank += blockDim.x) {
      calls_differ |= !(posts[rank].call == origin_.call);
      serials_differ |= posts[rank].serial != job_.serial;
      visit(rank, posts[rank]);
    }
    if (__syncthreads_or(calls_differ) != 0) stop_for_difference(origin_, posts);
    return __syncthreads_or(serials_differ) == 0;
  }

  /// Runs any barrier after the first.
  void pass() {
    barrier(job_, ++barriers_, /*first=*/false);
    __syncthreads();
  }

 private:
  struct Shared {
    std::uint32_t barriers;
  };

  /// Each thread waits for the ranks from its own index on. The block must then synchronize.
  __noinline__ static void barrier(const Job& job, std::uint32_t number, bool first) {
    const JobOrigin& origin = job.origin;
    Lane& own = lane_of(job, origin.rank);
    if (arrive(own, number)) {
#pragma unroll 1
      for (std::uint32_t rank = threadIdx.x; rank < origin.ranks; rank += blockDim.x) {
        Post& post = lane_of(job, rank).posts[number % 2][origin.rank];
        if (first) {
          post.call = origin.call;
          post.offset = reinterpret_cast<std::uintptr_t>(job.input) -
                        reinterpret_cast<std::uintptr_t>(job.workspaces[origin.rank]);
          post.serial = job.serial;
        }
        device::store<Order::release>(&post.barrier, number);
      }
    }
    device::Deadline deadline(*origin.status_page, origin.timeout_ns, &own.given_up);
#pragma unroll 1
    for (std::uint32_t rank = threadIdx.x; rank < origin.ranks; rank += blockDim.x) {
      const Post& post = own.posts[number % 2][rank];
      if (!deadline.retry([&] { return device::load<Order::acquire>(&post.barrier) == number; }))
        give_up(job, rank);
    }
  }

  /// Says whether this block is the last to arrive. Each block releases its threads' accesses, and
  /// the last acquires them all, so that its posts publish the whole grid's.
  static bool arrive(Lane& own, std::uint32_t number) {
    __syncthreads();
    const bool last =
        threadIdx.x == 0 &&
        (gridDim.x == 1 || device::increment<Order::acq_rel>(&own.arrivals) == gridDim.x - 1);
    if (last) {
      device::store<Order::relaxed>(&own.arrivals, 0);
      own.barriers = number;
    }
    return __syncthreads_or(last) != 0;
  }

  [[noreturn]] __noinline__ static void give_up(const Job& job, std::uint32_t late_rank) {
    const std::uint32_t told =
        device::load<Order::relaxed>(&lane_of(job, job.origin.rank).given_up);
    stop(job.origin, told == 0 ? FaultReport::Fault::timed_out : FaultReport::Fault::peer_timed_out,
         [&](FaultReport& report) {
           report.late_rank = told == 0 ? late_rank : told - 1;
#pragma unroll 1
           for (std::uint32_t rank = 0; rank < job.origin.ranks; ++rank)
             device::store<Order::relaxed>(&lane_of(job, rank).given_up, report.late_rank + 1);
         });
  }

  [[noreturn]] static void stop_for_difference(const JobOrigin& origin, const Post* posts) {
    stop(origin, FaultReport::Fault::calls_differ, [&](FaultReport& report) {
      report.account_count = origin.ranks;
#pragma unroll 1
      for (std::uint32_t rank = 0; rank < origin.ranks; ++rank)
        report.accounts[rank] = {rank, posts[rank].call};
    });
  }

  const Job& job_;
  const JobOrigin& origin_;
  Shared& shared_ = device::block_shared<Shared>();
  std::uint32_t barriers_ = 0;
};

}  // namespace symmem::collectives::cuda

// How the collective kernels of a group's ranks meet.
#pragma once

#include "collectives/cuda/job.hpp"
#include "nvshmem/deadline.cuh"

namespace symmem::collectives::cuda {

using device::Order;
using nvshmem::CallInfo;
using nvshmem::Lane;
using nvshmem::LaneReport;
using nvshmem::Post;

inline bool operator==(const CallInfo& one, const CallInfo& other) {
  std::uint64_t differing = 0;
  for (std::size_t at = 0; at < sizeof one.words / sizeof one.words[0]; ++at)
    differing |= one.words[at] ^ other.words[at];
  return differing == 0;
}

/// Tells the host, unless it has yet to read the lane's last report. `fill` adds the details.
template <class Fill>
void report(const Origin& origin, std::uint32_t lane, LaneReport::Fault fault, const Fill& fill) {
  using nvshmem::StatusPage;
  LaneReport& to = origin.status_page->lanes[lane];
  if (!device::compare_and_swap(&to.state, StatusPage::kEmpty, StatusPage::kClaimed)) return;
  to.fault = fault;
  to.rank = origin.rank;
  to.number = origin.number;
  to.site = origin.site;
  to.timeout_ns = origin.timeout_ns;
  to.call = origin.call;
  fill(to);
  device::store<Order::release>(&to.state, StatusPage::kFull);
  // Also printed, because a program that only replays graphs makes no later call that could raise.
  printf("symmem: a collective failed on rank %u; its next call will say why\n", origin.rank);
}

/// The barriers of one job. Each is among all blocks of all ranks: the last of a rank's blocks to
/// arrive posts to every member, and every block waits for all posts. So ranks need not have
/// launched equal grids, as they have not if their calls differ.
///
/// All threads of a block must make the same calls. When one returns false, the kernel ends.
class Meeting {
 public:
  explicit Meeting(const Job& job) : job_(job), origin_(job.origin) {}

  Lane& lane_of(std::uint32_t rank) const { return job_.workspaces[rank]->lanes[job_.lanes[rank]]; }

  /// False if the lane is halted or spoiled.
  bool open() {
    if (threadIdx.x == 0) {
      const Lane& own = lane_of(origin_.rank);
      shared_.barriers = own.barriers;
      shared_.halted = job_.epoch != Job::kCaptured && own.halted == job_.epoch;
      shared_.spoiled = device::load<Order::relaxed>(&own.spoiled);
    }
    __syncthreads();
    barriers_ = shared_.barriers;
    if (shared_.spoiled != 0) give_up(LaneReport::Fault::spoiled, shared_.spoiled - 1);
    return shared_.spoiled == 0 && !shared_.halted;
  }

  /// That of the first barrier. Ask before it.
  std::uint32_t parity() const { return (barriers_ + 1) % 2; }

  /// The first barrier, which compares the calls. `visit(rank, post)` runs in one thread of each
  /// block.
  template <class Visit>
  bool compare(const Visit& visit) {
    const auto describe = [&](Post& post) {
      post.call = origin_.call;
      post.offset = reinterpret_cast<std::uintptr_t>(job_.input) -
                    reinterpret_cast<std::uintptr_t>(job_.workspaces[origin_.rank]);
      post.serial = job_.serial;
    };
    const auto examine = [&](std::uint32_t rank, const Post& post) {
      if (!(post.call == origin_.call)) return Outcome::differs;
      visit(rank, post);
      return post.serial == job_.serial ? Outcome::counterpart : Outcome::arrived;
    };
    if (!barrier(describe, examine)) return false;
    if (worst_ == Outcome::differs) report_difference();
    counterparts_ = worst_ == Outcome::counterpart && job_.serial != 0;
    return worst_ != Outcome::differs;
  }

  /// After `compare`: whether all ranks may touch each other's inputs.
  bool inputs_are_counterparts() const { return counterparts_; }

  /// Any later barrier.
  __noinline__ bool pass() {
    return barrier([](Post& /*post*/) {},
                   [](std::uint32_t /*rank*/, const Post& /*post*/) { return Outcome::arrived; });
  }

  /// For a fault that all ranks have found. The lane's later jobs do nothing until the host has
  /// raised it. `fill` is as for `report`.
  template <class Fill>
  void halt(LaneReport::Fault fault, const Fill& fill) const {
    if (blockIdx.x != 0 || threadIdx.x != 0) return;
    if (job_.epoch != Job::kCaptured) lane_of(origin_.rank).halted = job_.epoch;
    report(origin_, job_.lanes[origin_.rank], fault, fill);
  }

 private:
  /// Of waiting for one rank, from best to worst.
  enum class Outcome : std::uint8_t { counterpart, arrived, differs, spoiled, late };

  struct Shared {
    std::uint32_t barriers;
    std::uint32_t spoiled;
    bool halted;
    bool last;  // Whether this block was the last of its grid to arrive.
    Outcome outcomes[nvshmem::kMostMappedRanks];
  };

  template <class Describe, class Examine>
  bool barrier(const Describe& describe, const Examine& examine) {
    Lane& own = lane_of(origin_.rank);
    device::Deadline deadline(*origin_.status_page, origin_.timeout_ns);
    const std::uint32_t number = ++barriers_;
    if (arrive(own)) {
#pragma unroll 1
      for (std::uint32_t rank = threadIdx.x; rank < origin_.ranks; rank += blockDim.x) {
        Post& post = lane_of(rank).posts[number % 2][origin_.rank];
        describe(post);
        device::store<Order::release>(&post.barrier, number);
      }
    }
#pragma unroll 1
    for (std::uint32_t rank = threadIdx.x; rank < origin_.ranks; rank += blockDim.x) {
      const Post& post = own.posts[number % 2][rank];
      bool spoiled = false;
      const bool in_time = deadline.retry([&] {
        const bool posted = device::load<Order::acquire>(&post.barrier) == number;
        // Also after a post: its rank may have given up since, and be reusing its memory.
        spoiled = device::load<Order::relaxed>(&own.spoiled) != 0;
        return posted || spoiled;
      });
      shared_.outcomes[rank] = !in_time  ? Outcome::late
                               : spoiled ? Outcome::spoiled
                                         : examine(rank, post);
    }
    __syncthreads();
    return judge(own);
  }

  /// Says whether this block is the last to arrive. Each block releases its threads' accesses, and
  /// the last acquires them all, so that its posts publish the whole grid's.
  bool arrive(Lane& own) {
    __syncthreads();
    if (threadIdx.x == 0) {
      shared_.last =
          gridDim.x == 1 || device::increment<Order::acq_rel>(&own.arrivals) == gridDim.x - 1;
      if (shared_.last) {
        device::store<Order::relaxed>(&own.arrivals, 0);
        own.barriers = barriers_;
      }
    }
    __syncthreads();
    return shared_.last;
  }

  bool judge(const Lane& own) {
    std::uint32_t culprit = 0;
#pragma unroll 1
    for (std::uint32_t rank = 1; rank < origin_.ranks; ++rank) {
      if (shared_.outcomes[rank] > shared_.outcomes[culprit]) culprit = rank;
    }
    worst_ = shared_.outcomes[culprit];
    if (worst_ == Outcome::late) give_up(LaneReport::Fault::timed_out, culprit);
    if (worst_ == Outcome::spoiled)
      give_up(LaneReport::Fault::spoiled, device::load<Order::relaxed>(&own.spoiled) - 1);
    return worst_ < Outcome::spoiled;
  }

  __noinline__ void give_up(LaneReport::Fault fault, std::uint32_t late_rank) const {
    if (threadIdx.x != 0) return;
    report(origin_, job_.lanes[origin_.rank], fault,
           [&](LaneReport& to) { to.late_rank = late_rank; });
#pragma unroll 1
    for (std::uint32_t rank = 0; fault == LaneReport::Fault::timed_out && rank < origin_.ranks;
         ++rank) {
      device::store<Order::release>(&lane_of(rank).spoiled, late_rank + 1);
    }
  }

  __noinline__ void report_difference() const {
    const Lane& own = lane_of(origin_.rank);
    halt(LaneReport::Fault::calls_differ, [&](LaneReport& to) {
      to.account_count = origin_.ranks;
#pragma unroll 1
      for (std::uint32_t rank = 0; rank < origin_.ranks; ++rank)
        to.accounts[rank] = {rank, own.posts[barriers_ % 2][rank].call};
    });
  }

  const Job& job_;
  const Origin& origin_;
  Shared& shared_ = device::block_shared<Shared>();
  std::uint32_t barriers_ = 0;
  Outcome worst_ = Outcome::counterpart;
  bool counterparts_ = false;
};

}  // namespace symmem::collectives::cuda

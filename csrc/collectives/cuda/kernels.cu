// The collective kernels. Their text is part of the extension, and NVRTC compiles it for the GPU at
// hand.
//
// A Job is one whole collective, which takes one of three ways. All ranks choose alike.
//
//  * One-shot, if it is small. A rank copies its input to its lane's outbox, and after one barrier
//    reads every rank's. The outboxes alternate, so no barrier need follow.
//  * Direct, if the inputs are counterparts. Between two barriers, ranks work straight on them. An
//    all_reduce is two-shot: each rank reduces its share, and writes that to all.
//  * Staged. The same through the workspaces, a strip at a time, in alternate halves. While the
//    links carry one strip, the next is being staged.
//
// No output is written before the first barrier has shown that the calls are alike.
#include "collectives/cuda/memory.cuh"
#include "collectives/cuda/protocol.cuh"

namespace symmem::collectives::cuda {

class MappedCollective {
 public:
  explicit MappedCollective(const Job& job)
      : job_(job),
        rank_(job.origin.rank),
        ranks_(job.origin.ranks),
        one_shot_(is_one_shot(job.kind, job.piece, ranks_)),
        two_shot_(job.kind == Kind::all_reduce && !one_shot_),
        rows_(two_shot_ ? ranks_ : pieces_in(job.kind, ranks_)),
        width_(row_width(one_shot_ ? Lane::kOutboxBytes : job.strip, rows_)),
        barrier_(job) {}

  void run() {
    // A rank that knows that it must stage does so first, since that may save a barrier.
    const bool must_stage = one_shot_ || job_.serial == 0;
    if (must_stage) stage(0);
    const bool serials_agree =
        barrier_.compare([this](std::uint32_t rank, const Post& post) { locate(rank, post); });
    if (one_shot_) return exchange(0);
    if (serials_agree && !must_stage) {
      work_directly();
      return barrier_.pass();  // Each rank's input is its own again.
    }
    if (!serials_agree) {
      if (!must_stage) stage(0);
      barrier_.pass();
    }
    work_in_strips();
  }

 private:
  /// For each rank, where its piece for this rank lies. In an all_reduce, the input is whole.
  struct Sources {
    std::byte* inputs[nvshmem::kMostMappedRanks];
    std::byte* staged[nvshmem::kMostMappedRanks];
  };

  /// The part of an input that is staged in one row. With several rows, each is for one rank.
  Range row_of_input(std::uint32_t row) const {
    return two_shot_ ? share_of(job_.piece, row, ranks_) : Range{row * job_.piece, job_.piece};
  }

  std::uint32_t own_row() const { return rows_ == 1 ? 0 : rank_; }

  static std::size_t half_for(std::size_t strip) {
    return strip % 2 * sizeof(nvshmem::Workspace::staging[0]);
  }

  std::byte* staged_row(std::uint32_t rank, std::uint32_t row, const std::byte* original) const {
    std::byte* const area =
        one_shot_ ? lane_of(job_, rank).outbox[parity_] : job_.workspaces[rank]->staging[0];
    return staged_row_in(area, width_, row, original);
  }

  void locate(std::uint32_t rank, const Post& post) {
    const std::uintptr_t input =
        reinterpret_cast<std::uintptr_t>(job_.workspaces[rank]) + post.offset;
    sources_.inputs[rank] =
        reinterpret_cast<std::byte*>(input + (two_shot_ ? 0 : own_row() * job_.piece));
    sources_.staged[rank] = staged_row(rank, own_row(), sources_.inputs[rank]);
  }

  AddressList inputs(std::size_t shift) const { return {sources_.inputs, {}, ranks_, shift}; }

  /// Calls `visit(peer, workers)` for each other rank.
  template <class Visit>
  void for_each_peer(const Visit& visit) const {
    for_each_row(ranks_ - 1, [&](std::uint32_t index, Workers workers) {
      visit(index < rank_ ? index : index + 1, workers);
    });
  }

  /// Copies a strip of each row that a peer will read to where it will read it.
  void stage(std::size_t strip) const {
    const auto stage_row = [&](std::uint32_t row, Workers workers) {
      const Range range = row_of_input(row).part(strip, width_);
      if (range.size == 0) return;
      const std::byte* const original = job_.input + range.at;
      copy(AddressList::only(staged_row(rank_, row, original) + half_for(strip)), original,
           range.size, workers);
    };
    if (rows_ > 1) {
      for_each_peer(stage_row);
    } else if (job_.kind != Kind::broadcast || rank_ == job_.root) {
      stage_row(0, Workers::of_grid());
    }
  }

  /// Uses a strip that the peers have staged. This rank's own piece is read where it is.
  void exchange(std::size_t strip) const {
    const Range range = row_of_input(own_row()).part(strip, width_);
    if (range.size == 0) return;
    std::byte* const own = job_.input + range.at;
    const AddressList pieces{sources_.staged, {}, ranks_, half_for(strip), rank_, own};
    if (!two_shot_) return write_outputs(pieces, {strip * width_, range.size});
    // The row that a rank would have staged for itself carries its result to the peers instead.
    std::byte* const for_peers = sources_.staged[rank_] + half_for(strip);
    reduce(AddressList::both(own, for_peers), pieces, range.size, job_.scalar, job_.reduction);
  }

  /// The second shot of a staged all_reduce: it fetches what each peer has reduced of a strip.
  void collect(std::size_t strip) const {
    for_each_peer([&](std::uint32_t peer, Workers workers) {
      const Range range = row_of_input(peer).part(strip, width_);
      if (range.size == 0) return;
      copy(AddressList::only(job_.input + range.at),
           staged_row(peer, peer, sources_.inputs[peer]) + half_for(strip), range.size, workers);
    });
  }

  /// Writes `range` of this rank's outputs, from every rank's piece for it.
  void write_outputs(const AddressList& pieces, Range range) const {
    const AddressList out = AddressList::only(job_.outputs[0] + range.at);
    if (job_.kind == Kind::all_reduce || job_.kind == Kind::reduce_scatter) {
      reduce(out, pieces, range.size, job_.scalar, job_.reduction);
    } else if (job_.kind != Kind::broadcast) {
      for_each_row(ranks_, [&](std::uint32_t rank, Workers workers) {
        copy(AddressList::only(job_.outputs[rank] + range.at), pieces[rank], range.size, workers);
      });
    } else if (rank_ != job_.root) {
      copy(out, pieces[job_.root], range.size, Workers::of_grid());
    }
  }

  // Ranks run unsynchronized here, so no byte that one writes may be touched by another.
  void work_directly() const {
    if (job_.kind == Kind::all_reduce) {
      const Range share = row_of_input(rank_);
      reduce(inputs(share.at), inputs(share.at), share.size, job_.scalar, job_.reduction);
    } else if (job_.kind != Kind::broadcast) {
      write_outputs(inputs(0), {0, job_.piece});
    } else if (rank_ != job_.root) {
      // Each of the others passes a share on, so that the root's link carries the data once.
      const Range share = share_of(job_.piece, rank_ < job_.root ? rank_ : rank_ - 1, ranks_ - 1);
      copy(inputs(share.at), inputs(share.at)[job_.root], share.size, Workers::of_grid());
    }
  }

  // Between two barriers, one strip is exchanged, the next staged and the one before it collected.
  // So a row is written again two strips later, after a barrier that follows every read of it.
  // After the last barrier, each rank's workspace is its own again.
  void work_in_strips() {
    const std::size_t steps = ((row_of_input(0).size + width_ - 1) / width_) + (two_shot_ ? 1 : 0);
    // Half of the warps stage first and half last, which keeps the links busy all the time.
    const bool stages_first = ((threadIdx.x / kWarpThreads) + blockIdx.x) % 2 == 0;
#pragma unroll 1
    for (std::size_t strip = 0; strip < steps; ++strip) {
      if (stages_first) stage(strip + 1);
      exchange(strip);
      if (two_shot_ && strip > 0) collect(strip - 1);
      if (!stages_first) stage(strip + 1);
      barrier_.pass();
    }
  }

  const Job& job_;
  const std::uint32_t rank_;
  const std::uint32_t ranks_;
  const bool one_shot_;
  const bool two_shot_;  // An all_reduce in which each rank reduces one share. It is in place.
  const std::uint32_t rows_;
  const std::size_t width_;  // Of a staged row.
  GroupBarrier barrier_;
  Sources& sources_ = device::block_shared<Sources>();
  const std::uint32_t parity_ = barrier_.parity();
};

/// Stops the device if any rank's call differs from this rank's. One thread runs it.
inline void compare_calls(const LocalJob& job) {
  const JobOrigin& origin = job.origin;
#pragma unroll 1
  for (std::uint32_t rank = 0; rank < origin.ranks; ++rank) {
    const CallInfo& theirs =
        *reinterpret_cast<const CallInfo*>(job.from.first + (rank * job.from.pitch));
    if (theirs == origin.call) continue;
    stop(origin, FaultReport::Fault::calls_differ, [&](FaultReport& report) {
      report.account_count = 2;
      report.accounts[0] = {origin.rank, origin.call};
      report.accounts[1] = {rank, theirs};
    });
  }
}

inline void run(const LocalJob& job) {
  const AddressList from{nullptr, job.from, job.rows, 0};
  const AddressList to{nullptr, job.to, job.rows, 0};
  if (job.step == LocalJob::Step::announce || job.step == LocalJob::Step::compare) {
    if (Workers::of_grid().index != 0) return;
    if (job.step == LocalJob::Step::compare) return compare_calls(job);
    *reinterpret_cast<CallInfo*>(job.to.first) = job.origin.call;
  } else if (job.step == LocalJob::Step::reduce) {
    reduce(AddressList::only(to[0]), from, job.nbytes, job.scalar, job.reduction);
  } else {
    for_each_row(job.rows, [&](std::uint32_t row, Workers workers) {
      copy(AddressList::only(to[row]), from[row], job.nbytes, workers);
    });
  }
}

}  // namespace symmem::collectives::cuda

extern "C" __global__ void __launch_bounds__(512, 1)
    symmem_collective(const __grid_constant__ symmem::collectives::cuda::Job job) {
  symmem::collectives::cuda::MappedCollective(job).run();
}

extern "C" __global__ void __launch_bounds__(512, 1)
    symmem_local_step(const __grid_constant__ symmem::collectives::cuda::LocalJob job) {
  symmem::collectives::cuda::run(job);
}

// The collective kernels. Their text is part of the extension, and NVRTC compiles it for the GPU at
// hand.
//
// A Job is one whole collective, which takes one of three ways. All ranks choose alike.
//
//  * One-shot, if it is small. A rank copies its input to its lane's outbox, and after one barrier
//    reads every rank's. The outboxes alternate, so no barrier need follow.
//  * Direct, if the inputs are counterparts. Between two barriers, ranks work straight on them. An
//    all_reduce is two-shot: each rank reduces its share, and writes that to all.
//  * Staged. The same through the workspaces, a strip at a time, in alternate halves.
//
// No output is written before the first barrier has shown that the calls are alike.
#include "collectives/cuda/memory.cuh"
#include "collectives/cuda/protocol.cuh"

namespace symmem::collectives::cuda {

class Collective {
 public:
  explicit Collective(const Job& job)
      : job_(job),
        rank_(job.origin.rank),
        ranks_(job.origin.ranks),
        rows_(pieces_in(job.kind, ranks_)),
        one_shot_(is_one_shot(job.kind, job.piece, ranks_)),
        width_(width_within(one_shot_ ? Lane::kOutboxBytes : nvshmem::Workspace::kStagingBytes,
                            rows_)),
        meeting_(job) {}

  void run() {
    if (one_shot_) stage(0, job_.piece, 0);
    const bool serials_agree =
        meeting_.compare([this](std::uint32_t rank, const Post& post) { locate(rank, post); });
    if (one_shot_) return exchange(staged(0), 0, job_.piece);
    serials_agree&& job_.serial != 0 ? work_directly() : work_in_strips();
    meeting_.pass();  // Each rank's input and workspace are its own again.
  }

 private:
  /// For each rank, where its piece for this rank lies.
  struct Sources {
    std::byte* inputs[nvshmem::kMostMappedRanks];
    std::byte* staged[nvshmem::kMostMappedRanks];
  };

  std::byte* staged_row(std::uint32_t rank, std::uint32_t row, const std::byte* original) const {
    std::byte* const area =
        one_shot_ ? lane_of(job_, rank).outbox[parity_] : job_.workspaces[rank]->staging[0];
    return staged_row_in(area, width_, row, original);
  }

  void locate(std::uint32_t rank, const Post& post) {
    const std::uint32_t row = rows_ == 1 ? 0 : rank_;
    const std::uintptr_t input =
        reinterpret_cast<std::uintptr_t>(job_.workspaces[rank]) + post.offset;
    sources_.inputs[rank] = reinterpret_cast<std::byte*>(input + (row * job_.piece));
    sources_.staged[rank] = staged_row(rank, row, sources_.inputs[rank]);
  }

  Places staged(std::size_t shift) const { return {sources_.staged, {}, ranks_, shift}; }
  Places inputs(std::size_t shift) const { return {sources_.inputs, {}, ranks_, shift}; }

  /// Copies a strip of each row of the input to where the peers will read it.
  void stage(std::size_t at, std::size_t length, std::size_t half) const {
    if (length == 0 || (job_.kind == Kind::broadcast && rank_ != job_.root)) return;
    for_each_row(rows_, [&](std::uint32_t row, Workers workers) {
      const std::byte* const original = job_.input + (row * job_.piece) + at;
      copy(Places::only(staged_row(rank_, row, original) + half), original, length, workers);
    });
  }

  /// Writes a strip of this rank's outputs, from every rank's piece for it.
  void exchange(const Places& pieces, std::size_t at, std::size_t length) const {
    if (length == 0) return;
    const Places out = Places::only(job_.outputs[0] + at);
    if (job_.kind == Kind::all_reduce || job_.kind == Kind::reduce_scatter) {
      reduce(out, pieces, length, job_.scalar, job_.reduction);
    } else if (job_.kind != Kind::broadcast) {
      for_each_row(ranks_, [&](std::uint32_t rank, Workers workers) {
        copy(Places::only(job_.outputs[rank] + at), pieces[rank], length, workers);
      });
    } else if (rank_ != job_.root) {
      copy(out, pieces[job_.root], length, Workers::of_grid());
    }
  }

  // Ranks run unsynchronized here, so no byte that one writes may be touched by another.
  void work_directly() const {
    if (job_.kind == Kind::all_reduce) {
      const Share share(job_.piece, rank_, ranks_);
      reduce(inputs(share.at), inputs(share.at), share.size, job_.scalar, job_.reduction);
    } else if (job_.kind != Kind::broadcast) {
      exchange(inputs(0), 0, job_.piece);
    } else if (rank_ != job_.root) {
      // Each of the others passes a share on, so that the root's link carries the data once.
      const Share share(job_.piece, rank_ < job_.root ? rank_ : rank_ - 1, ranks_ - 1);
      copy(inputs(share.at), inputs(share.at)[job_.root], share.size, Workers::of_grid());
    }
  }

  // A half is written again two strips later, after a barrier that follows every read of it.
  void work_in_strips() {
    std::size_t half = 0;
#pragma unroll 1
    for (std::size_t at = 0; at < job_.piece; at += width_) {
      const std::size_t length = smaller(width_, job_.piece - at);
      stage(at, length, half);
      meeting_.pass();
      if (job_.kind != Kind::all_reduce) {
        exchange(staged(half), at, length);
      } else {
        const Share own(length, rank_, ranks_);
        const Places shares = staged(half + own.at);
        reduce(Places::only(shares[rank_]), shares, own.size, job_.scalar, job_.reduction);
        meeting_.pass();
        for_each_row(ranks_, [&](std::uint32_t rank, Workers workers) {
          const Share theirs(length, rank, ranks_);
          copy(Places::only(job_.outputs[0] + at + theirs.at), staged(half + theirs.at)[rank],
               theirs.size, workers);
        });
      }
      half = nvshmem::Workspace::kStagingBytes - half;
    }
  }

  const Job& job_;
  const std::uint32_t rank_;
  const std::uint32_t ranks_;
  const std::uint32_t rows_;  // The pieces in the input.
  const bool one_shot_;
  const std::size_t width_;
  Meeting meeting_;
  Sources& sources_ = device::block_shared<Sources>();
  const std::uint32_t parity_ = meeting_.parity();
};

/// For one thread.
inline void compare_calls(const LocalJob& job) {
  const Origin& origin = job.origin;
#pragma unroll 1
  for (std::uint32_t rank = 0; rank < origin.ranks; ++rank) {
    const CallInfo& theirs =
        *reinterpret_cast<const CallInfo*>(job.from.first + (rank * job.from.pitch));
    if (theirs == origin.call) continue;
    stop(origin, Report::Fault::calls_differ, [&](Report& report) {
      report.account_count = 2;
      report.accounts[0] = {origin.rank, origin.call};
      report.accounts[1] = {rank, theirs};
    });
  }
}

inline void run(const LocalJob& job) {
  const Places from{nullptr, job.from, job.rows, 0};
  const Places to{nullptr, job.to, job.rows, 0};
  if (job.step == LocalJob::Step::announce || job.step == LocalJob::Step::compare) {
    if (Workers::of_grid().index != 0) return;
    if (job.step == LocalJob::Step::compare) return compare_calls(job);
    *reinterpret_cast<CallInfo*>(job.to.first) = job.origin.call;
  } else if (job.step == LocalJob::Step::reduce) {
    reduce(Places::only(to[0]), from, job.nbytes, job.scalar, job.reduction);
  } else {
    for_each_row(job.rows, [&](std::uint32_t row, Workers workers) {
      copy(Places::only(to[row]), from[row], job.nbytes, workers);
    });
  }
}

}  // namespace symmem::collectives::cuda

extern "C" __global__ void __launch_bounds__(512, 1)
    symmem_collective(const __grid_constant__ symmem::collectives::cuda::Job job) {
  symmem::collectives::cuda::Collective(job).run();
}

extern "C" __global__ void __launch_bounds__(512, 1)
    symmem_local_step(const __grid_constant__ symmem::collectives::cuda::LocalJob job) {
  symmem::collectives::cuda::run(job);
}

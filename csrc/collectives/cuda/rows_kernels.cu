// The kernels of all_to_all_v. rows_job.hpp outlines how the ranks settle the splits.
#include "collectives/cuda/memory.cuh"
#include "collectives/cuda/protocol.cuh"
#include "collectives/cuda/rows_job.hpp"

namespace symmem::collectives::cuda {

inline std::byte* address_from(const nvshmem::Workspace* workspace, std::uint64_t offset) {
  return reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(workspace) + offset);
}

/// One rank's side of the two exchanges. One thread runs each step.
struct Negotiation {
  const JobOrigin& origin;
  const RowOperands& operands;
  const nvshmem::Workspace* workspace;
  const RowTables tables;

  std::uint64_t offset_of(const std::byte* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(workspace);
  }

  std::size_t bytes_of(const PieceOffer& offer) const {
    return static_cast<std::size_t>(offer.rows) * operands.row_bytes;
  }

  void offer(std::int32_t pe) const {
    const SplitsFault fault =
        check_splits(origin.rank, operands.splits, origin.ranks, operands.input.rows);
    std::uint64_t offset = offset_of(operands.input.data);
#pragma unroll 1
    for (std::uint32_t peer = 0; peer < origin.ranks; ++peer) {
      const PieceOffer made{offset, fault ? 0 : operands.splits[peer], pe,
                            operands.input.symmetric};
      tables.offers_sent[peer] = made;
      offset += bytes_of(made);
    }
    tables.totals->fault = fault;
  }

  /// With `one_sided`, a piece can move only if one of its ends is symmetric.
  void answer(bool one_sided) const {
    SplitsFault fault = tables.totals->fault;
    std::int64_t rows = 0;
    std::size_t longest = 0;
#pragma unroll 1
    for (std::uint32_t peer = 0; peer < origin.ranks; ++peer) {
      const PieceOffer offered = tables.offers_received[peer];
      const std::size_t nbytes = bytes_of(offered);
      tables.answers_sent[peer].offset =
          offset_of(operands.output.data) + (static_cast<std::size_t>(rows) * operands.row_bytes);
      rows += offered.rows;
      if (nbytes > longest) longest = nbytes;
      if (!fault && one_sided && nbytes != 0 && !offered.symmetric && !operands.output.symmetric)
        fault = {SplitsFault::Kind::unreachable, origin.rank, 0, peer};
    }
    const SplitsFault overflow = check_room(origin.rank, rows, operands.output.rows);
    if (overflow && !tables.totals->fault) fault = overflow;
#pragma unroll 1
    for (std::uint32_t peer = 0; peer < origin.ranks; ++peer) {
      tables.answers_sent[peer].longest = longest;
      tables.answers_sent[peer].fault = fault;
    }
    tables.totals->received_bytes = static_cast<std::size_t>(rows) * operands.row_bytes;
  }

  /// Stops the device if any rank has found a fault. All ranks report the same one.
  void judge(const PieceAnswer* answers) const {
#pragma unroll 1
    for (std::uint32_t peer = 0; peer < origin.ranks; ++peer) {
      if (!answers[peer].fault) continue;
      stop(origin, FaultReport::Fault::splits,
           [&](FaultReport& report) { report.splits = answers[peer].fault; });
    }
  }

  void write_received() const {
#pragma unroll 1
    for (std::uint32_t peer = 0; peer < origin.ranks; ++peer)
      operands.received[peer] = tables.offers_received[peer].rows;
  }
};

/// Runs all_to_all_v among mapped peers. Its tables are in the lanes' outboxes, where peers read
/// them after a barrier. The data then moves as in kernels.cu: directly, or in strips.
class MappedRows {
 public:
  explicit MappedRows(const RowsJob& job)
      : job_(job.job),
        operands_(job.operands),
        rank_(job_.origin.rank),
        ranks_(job_.origin.ranks),
        barrier_(job_) {}

  void run() {
    const bool leader = Workers::of_grid().index == 0;
    const Negotiation own{job_.origin, operands_, job_.workspaces[rank_], tables_of(rank_)};
    if (leader) own.offer(0);
    const bool serials_agree =
        barrier_.compare([](std::uint32_t /*rank*/, const Post& /*post*/) {});
    if (blockIdx.x == 0) {
      gather(own.tables.offers_received, &RowTables::offers_sent);
      if (leader) own.answer(false);
    }
    barrier_.pass();
    PieceAnswer* const answers = device::block_shared<Answers>().by_rank;
    gather(answers, &RowTables::answers_sent);
    own.judge(answers);
    move(own, answers, serials_agree && job_.serial != 0);
    barrier_.pass();  // Each rank's input, outbox and workspace are its own again.
    if (leader) own.write_received();
  }

 private:
  struct Answers {
    PieceAnswer by_rank[nvshmem::kMostMappedRanks];
  };

  RowTables tables_of(std::uint32_t rank) const {
    return {lane_of(job_, rank).outbox[parity_], ranks_};
  }

  /// The block copies each rank's record for this one.
  template <class Record>
  void gather(Record* to, Record* RowTables::* list) const {
#pragma unroll 1
    for (std::uint32_t rank = threadIdx.x; rank < ranks_; rank += blockDim.x)
      to[rank] = (tables_of(rank).*list)[rank_];
    __syncthreads();
  }

  void move(const Negotiation& own, const PieceAnswer* answers, bool counterparts) {
    const auto source = [&](std::uint32_t sender) {
      return address_from(job_.workspaces[sender], own.tables.offers_received[sender].offset);
    };
    // Copies a strip of each sender's piece, from `from(sender)`.
    const auto receive = [&](std::size_t at, std::size_t width, const auto& from) {
      for_each_row(ranks_, [&](std::uint32_t sender, Workers workers) {
        const std::size_t nbytes = own.bytes_of(own.tables.offers_received[sender]);
        if (at >= nbytes) return;
        std::byte* const landing =
            address_from(own.workspace, own.tables.answers_sent[sender].offset);
        copy(AddressList::only(landing + at), from(sender), smaller(width, nbytes - at), workers);
      });
    };
    std::size_t longest = 0;
#pragma unroll 1
    for (std::uint32_t rank = 0; rank < ranks_; ++rank) {
      if (answers[rank].longest > longest) longest = answers[rank].longest;
    }
    if (counterparts) return receive(0, longest, source);

    const std::size_t width = row_width(job_.strip, ranks_);
#pragma unroll 1
    for (std::size_t at = 0, half = 0; at < longest; at += width, half = 1 - half) {
      for_each_row(ranks_, [&](std::uint32_t receiver, Workers workers) {
        const PieceOffer offered = own.tables.offers_sent[receiver];
        if (at >= own.bytes_of(offered)) return;
        const std::byte* const piece = address_from(own.workspace, offered.offset);
        copy(AddressList::only(
                 staged_row_in(job_.workspaces[rank_]->staging[half], width, receiver, piece)),
             piece + at, smaller(width, own.bytes_of(offered) - at), workers);
      });
      barrier_.pass();
      receive(at, width, [&](std::uint32_t sender) {
        return staged_row_in(job_.workspaces[sender]->staging[half], width, rank_, source(sender));
      });
    }
  }

  const Job& job_;
  const RowOperands& operands_;
  const std::uint32_t rank_;
  const std::uint32_t ranks_;
  GroupBarrier barrier_;
  const std::uint32_t parity_ = barrier_.parity();
};

/// The part of one peer's piece that lies in the step's window, as a copy to or from that peer.
inline RemoteCopy plan(const RowsStep& step, const Negotiation& own, std::uint32_t index) {
  const std::uint32_t peer = index / RowTables::kSegmentsForPeer;
  const bool gets = step.step == RowsStep::Step::plan_gets;
  const PieceOffer theirs = own.tables.offers_received[peer];
  if (gets && !theirs.symmetric) return {};  // That peer puts.
  const PieceOffer offered = gets ? theirs : own.tables.offers_sent[peer];
  const std::size_t start =
      gets ? own.tables.answers_sent[peer].offset - own.offset_of(step.operands.output.data)
           : offered.offset - own.offset_of(step.operands.input.data);
  const std::size_t first = start > step.at ? start : step.at;
  const std::size_t end = smaller(start + own.bytes_of(offered), step.at + step.nbytes);
  if (first >= end) return {};
  const Range share =
      share_of(end - first, index % RowTables::kSegmentsForPeer, RowTables::kSegmentsForPeer);
  std::byte* const here = step.memory + (first - step.at) + share.at;
  std::byte* const there =
      address_from(own.workspace,
                   gets ? offered.offset : own.tables.answers_received[peer].offset) +
      (first - start) + share.at;
  return {gets ? here : there, gets ? there : here, share.size, theirs.pe};
}

/// Runs one step of a call across the network. The tables are in the staging area's second half.
inline void run(const RowsStep& step) {
  using Step = RowsStep::Step;
  const Negotiation own{step.origin, step.operands, step.workspace,
                        RowTables(step.workspace->staging[1], step.origin.ranks)};
  const Workers workers = Workers::of_grid();
  if (step.step >= Step::plan_gets) {
    const std::size_t received = own.tables.totals->received_bytes;
    if (step.step != Step::unstage) {
#pragma unroll 1
      for (std::uint32_t index = workers.index;
           index < step.origin.ranks * RowTables::kSegmentsForPeer; index += workers.count) {
        own.tables.segments[index] = plan(step, own, index);
      }
    } else if (step.at < received) {
      copy(AddressList::only(step.operands.output.data + step.at), step.memory,
           smaller(step.nbytes, received - step.at), workers);
    }
  } else if (workers.index != 0) {
    return;
  } else if (step.step == Step::offer) {
    own.offer(step.pe);
  } else if (step.step == Step::answer) {
    own.answer(true);
  } else {
    own.judge(own.tables.answers_received);
    own.write_received();
  }
}

}  // namespace symmem::collectives::cuda

extern "C" __global__ void __launch_bounds__(512, 1)
    symmem_rows(const __grid_constant__ symmem::collectives::cuda::RowsJob job) {
  symmem::collectives::cuda::MappedRows(job).run();
}

extern "C" __global__ void __launch_bounds__(512, 1)
    symmem_rows_step(const __grid_constant__ symmem::collectives::cuda::RowsStep step) {
  symmem::collectives::cuda::run(step);
}

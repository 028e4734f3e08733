// NVSHMEM moves data only between symmetric addresses that are equal on all ranks. Other operands
// go through the workspace, a strip at a time.
//
// A reduction is an all-to-all, a local reduction and, for all_reduce, an all-gather. NVSHMEM's own
// would add in a different order on each rank, and its reduce-scatter aborts on large inputs.
#include "collectives/cuda/call.hpp"

namespace symmem::collectives::cuda {
namespace {

using Step = LocalJob::Step;

constexpr std::size_t kAlignment = 16;  // Of the widest element, and of NVSHMEM's own copies.
constexpr std::size_t kHalf = nvshmem::Workspace::kStagingBytes;

class NetworkCall {
 public:
  NetworkCall(const StreamCall& call, nvshmem::Team team)
      : call_(call),
        team_(team),
        ranks_(call.ranks()),
        inbox_(std::data(call.session.workspace().staging[0])),
        outbox_(std::data(call.session.workspace().staging[1])) {}

  /// Compares the ranks' calls on the device. If they differ, no later step runs.
  void compare_calls() const {
    step(Step::announce, {outbox_, 0}, {}, 1, 0);
    move(Kind::all_gather, inbox_, outbox_, sizeof call_.info);
    step(Step::compare, {}, {inbox_, sizeof call_.info}, ranks_, 0);
  }

  void move_directly() const { move(call_.kind, call_.output, call_.input, call_.piece); }

  // A strip of every row is read before any is written, so the in-place forms need no care.
  void move_in_strips() const {
    const std::size_t widest_row = kHalf / ranks_ / kAlignment * kAlignment;
    std::size_t width = widest_row;
    if (call_.kind == Kind::all_reduce || call_.kind == Kind::broadcast) width *= ranks_;
    for (std::size_t at = 0; at < call_.piece; at += width) {
      move_strip({call_.output + at, call_.piece}, {call_.input + at, call_.piece},
                 std::min(width, call_.piece - at));
    }
  }

 private:
  void move_strip(Rows out, Rows input, std::size_t length) const {
    const std::size_t pitch = round_up(
        call_.kind == Kind::all_reduce ? (length + ranks_ - 1) / ranks_ : length, kAlignment);
    const Rows inbox{inbox_, pitch};
    const Rows outbox{outbox_, pitch};
    switch (call_.kind) {
      case Kind::all_reduce:
        // The last rows may be short, or empty. What is reduced beyond the strip is dropped.
        step(Step::copy, outbox, input, 1, length);
        move(Kind::all_to_all, inbox_, outbox_, pitch);
        step(Step::reduce, outbox, inbox, ranks_, pitch);
        move(Kind::all_gather, inbox_, outbox_, pitch);
        return step(Step::copy, out, inbox, 1, length);
      case Kind::broadcast:
        if (call_.route.rank == call_.root) step(Step::copy, outbox, input, 1, length);
        move(Kind::broadcast, inbox_, outbox_, pitch);
        if (call_.route.rank != call_.root) step(Step::copy, out, inbox, 1, length);
        return;
      case Kind::all_gather:
        step(Step::copy, outbox, input, 1, length);
        move(Kind::all_gather, inbox_, outbox_, pitch);
        return step(Step::copy, out, inbox, ranks_, length);
      default:
        step(Step::copy, outbox, input, ranks_, length);
        move(Kind::all_to_all, inbox_, outbox_, pitch);
        return step(call_.kind == Kind::all_to_all ? Step::copy : Step::reduce, out, inbox, ranks_,
                    length);
    }
  }

  void step(Step what, Rows to, Rows from, std::uint32_t rows, std::size_t nbytes) const {
    LocalJob job{call_.origin(), what, call_.scalar, call_.reduction, to, from, rows, nbytes};
    const nvshmem::Device& device = call_.session.device();
    device.launch(nvshmem::Kernel::local_step, device.grid_for(rows * nbytes), &job, call_.stream);
  }

  void move(Kind kind, std::byte* to, const std::byte* from, std::size_t piece) const {
    queue_nvshmem_collective(call_, team_, kind, to, from, piece);
  }

  const StreamCall& call_;
  const nvshmem::Team team_;
  const std::uint32_t ranks_;
  std::byte* const inbox_;
  std::byte* const outbox_;
};

}  // namespace

void queue_nvshmem_collective(const StreamCall& call, nvshmem::Team team, Kind kind, std::byte* to,
                              const std::byte* from, std::size_t piece) {
  call.session.check_faults();  // On a stopped device, NVSHMEM would end the process.
  const nvshmem::Session::LockedApi nvshmem(call.session);
  // A member writes to its peers as soon as it arrives, when they may still be using `to`.
  int result = nvshmem->barrier(team, call.stream);
  if (result == 0 && kind == Kind::broadcast) {
    result = nvshmem->broadcast(team, to, from, piece, static_cast<int>(call.root), call.stream);
  } else if (result == 0 && kind != Kind::barrier) {
    result = (kind == Kind::all_gather ? nvshmem->all_gather : nvshmem->all_to_all)(
        team, to, from, piece, call.stream);
  }
  if (result == 0) return;
  throw Error(ErrorKind::backend_unavailable, "NVSHMEM refused a collective (result ", result, ")");
}

void queue_across_network(const StreamCall& call, nvshmem::Team team, Agreement agreement,
                          Caller& caller) {
  const NetworkCall network(call, team);
  if (agreement == Agreement::none) network.compare_calls();
  if (call.kind == Kind::all_to_all_v) return queue_rows_across_network(call, team, caller);
  agreement == Agreement::places ? network.move_directly() : network.move_in_strips();
}

}  // namespace symmem::collectives::cuda

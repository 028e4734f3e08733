#include "collectives/cuda/call.hpp"

namespace symmem::collectives::cuda {

void launch_mapped(const StreamCall& call) {
  Job job{call.origin(),  call.kind,   call.scalar,
          call.reduction, call.root,   call.piece,
          call.input,     call.serial, nvshmem::Workspace::kStagingBytes,
          {call.output},  {},          {}};
  const bool gathers = call.kind == Kind::all_gather || call.kind == Kind::all_to_all;
  // NOLINTBEGIN(*-constant-array-index): a mapped route has no more ranks than a Job.
  for (std::uint32_t rank = 0; rank < call.ranks(); ++rank) {
    if (gathers)
      job.outputs[rank] =
          call.outputs.empty() ? call.output + (rank * call.piece) : call.outputs[rank];
    job.workspaces[rank] =
        call.session.workspaces()[static_cast<std::size_t>(call.route.pes[rank])];
    job.lanes[rank] = call.route.lanes[rank];
  }
  // NOLINTEND(*-constant-array-index)
  const nvshmem::Device& device = call.session.device();
  if (call.kind == Kind::all_to_all_v) {
    RowsJob rows{job, call.rows};
    const auto most =
        static_cast<std::size_t>(std::max(call.rows.input.rows, call.rows.output.rows));
    return device.launch(nvshmem::Kernel::rows, device.grid_for(most * call.rows.row_bytes), &rows,
                         call.stream);
  }
  std::size_t moved = call.piece * (gathers ? call.ranks() : 1);
  // One-shot calls of different groups run at once, and the blocks of all must fit on the device.
  if (is_one_shot(call.kind, call.piece, call.ranks()))
    moved = std::min(moved, 2 * nvshmem::Lane::kOutboxBytes);
  device.launch(nvshmem::Kernel::collective, device.grid_for(moved), &job, call.stream);
}

}  // namespace symmem::collectives::cuda

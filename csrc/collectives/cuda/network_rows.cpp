// all_to_all_v across the network. NVSHMEM's host library wants sizes on the host, so a kernel
// lists the copies and its device library makes them.
//
// A receiver gets each piece whose sender's input is symmetric, and the other senders put. The
// local end of a copy must be symmetric too, so an operand that is not goes through the workspace,
// a strip at a time. That concerns only its own rank: ranks need not agree on the number of strips.
#include "collectives/cuda/call.hpp"

namespace symmem::collectives::cuda {

void queue_rows_across_network(const StreamCall& call, nvshmem::Team team, Caller& caller) {
  using enum RowsStep::Step;
  constexpr std::size_t kStrip = nvshmem::Workspace::kStagingBytes;
  nvshmem::Workspace& workspace = call.session.workspace();
  const nvshmem::Device& device = call.session.device();
  const RowOperands& operands = call.rows;
  std::byte* const staged = std::data(workspace.staging[0]);
  const RowTables tables(std::data(workspace.staging[1]), call.ranks());
  if (RowTables::bytes_for(call.ranks()) > kStrip)
    throw Error(ErrorKind::backend_unavailable, "the group is too large for all_to_all_v");

  const auto run = [&](RowsStep::Step what, std::byte* memory = nullptr, std::size_t at = 0,
                       std::size_t nbytes = 0) {
    RowsStep step{call.origin(), operands, &workspace, call.route.pes[call.route.rank],
                  what,          memory,   at,         nbytes};
    device.launch(nvshmem::Kernel::rows_step, device.grid_for(what == unstage ? nbytes : 0), &step,
                  call.stream);
  };
  const auto exchange = [&](auto* to, const auto* from) {
    queue_nvshmem_collective(call, team, Kind::all_to_all, reinterpret_cast<std::byte*>(to),
                             reinterpret_cast<const std::byte*>(from), sizeof *from);
  };
  const auto transfer = [&](RowsStep::Step plan, std::byte* memory, std::size_t at,
                            std::size_t nbytes) {
    run(plan, memory, at, nbytes);
    call.session.modules().launch(
        nvshmem::LinkedKernel::transfer, call.ranks() * RowTables::kSegmentsForPeer,
        {nvshmem::address_of(tables.segments), plan == plan_puts ? 1U : 0U}, call.stream, caller);
  };
  const auto bytes_in = [&](const RowOperands::Side& side) {
    return static_cast<std::size_t>(side.rows) * operands.row_bytes;
  };

  run(offer);
  exchange(tables.offers_received, tables.offers_sent);
  run(answer);
  exchange(tables.answers_received, tables.answers_sent);
  run(judge);

  const std::size_t output_bytes = bytes_in(operands.output);
  if (operands.output.symmetric) transfer(plan_gets, operands.output.data, 0, output_bytes);
  for (std::size_t at = 0; !operands.output.symmetric && at < output_bytes; at += kStrip) {
    const std::size_t nbytes = std::min(kStrip, output_bytes - at);
    transfer(plan_gets, staged, at, nbytes);
    run(unstage, staged, at, nbytes);
  }
  const std::size_t input_bytes = bytes_in(operands.input);
  for (std::size_t at = 0; !operands.input.symmetric && at < input_bytes; at += kStrip) {
    const std::size_t nbytes = std::min(kStrip, input_bytes - at);
    device.copy(staged, operands.input.data + at, nbytes, call.stream);
    transfer(plan_puts, staged, at, nbytes);
  }
  // The puts have arrived, and no peer reads this rank's input any more.
  queue_nvshmem_collective(call, team, Kind::barrier);
}

}  // namespace symmem::collectives::cuda

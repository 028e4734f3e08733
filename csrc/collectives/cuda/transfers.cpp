#include "collectives/cuda/transfers.hpp"

namespace symmem::collectives::cuda {

void queue_transfer(nvshmem::Session& session, const Transfer& transfer) {
  const nvshmem::Device& device = session.device();
  const nvshmem::Device::Scope scope(device);
  const Operand& local = transfer.local;
  session.check_usable();
  if (local.nbytes == 0) return;
  const std::optional<nvshmem::Capture> capture = device.capture_on(transfer.stream);
  const std::array leases{transfer.remote.lease, local.lease};
  session.pin(capture, std::span(leases).first(local.lease ? 2 : 1), transfer.site);

  const nvshmem::Workspace* const peer =
      session.workspaces()[static_cast<std::size_t>(transfer.pe)];
  const auto move = [&](std::byte* here, const Operand& there) {
    const nvshmem::Session::LockedApi nvshmem(session);
    if (!transfer.sending)
      return nvshmem->get(here, there.data, there.nbytes, transfer.pe, transfer.stream);
    nvshmem->put(there.data, here, there.nbytes, transfer.pe, transfer.stream);
    // Otherwise an idle device could have data in flight, to a block that is about to be reused.
    if (!peer) nvshmem->quiet(transfer.stream);
  };
  // The network reaches only symmetric memory, on this side too.
  const bool overlapping = peer == &session.workspace() && local.overlaps(transfer.remote);
  if (!overlapping && (peer || local.lease)) return move(local.data, transfer.remote);

  constexpr std::size_t kStrip = nvshmem::Workspace::kStagingBytes;
  std::byte* const staged = std::data(session.workspace().staging[0]);
  const std::size_t strips = round_up(local.nbytes, kStrip) / kStrip;
  const bool backwards = transfer.sending == (transfer.remote.data > local.data);  // As memmove.
  session.turns().take({.staging = true}, transfer.stream, capture, [&] {
    for (std::size_t strip = 0; strip < strips; ++strip) {
      const std::size_t at = (backwards ? strips - 1 - strip : strip) * kStrip;
      const Operand here = local.slice(at, kStrip);
      if (transfer.sending) device.copy(staged, here.data, here.nbytes, transfer.stream);
      move(staged, transfer.remote.slice(at, kStrip));
      if (!transfer.sending) device.copy(here.data, staged, here.nbytes, transfer.stream);
    }
  });
}

}  // namespace symmem::collectives::cuda

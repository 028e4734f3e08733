#include "collectives/cuda_transfers.hpp"

namespace symmem::collectives {

using nvshmem::Session;

void move_on_stream(Session& session, nvshmem::Team team, Movement movement,
                    const Transfer& transfer, int root) {
  const auto [to, from, nbytes, stream] = transfer;
  session.note_collective(session.device().capturing(stream));
  const Session::LockedApi nvshmem(session);
  // A member writes to its peers as soon as it arrives, when they may still be using `to`.
  int result = nvshmem->barrier(team, stream);
  if (result == 0) {
    switch (movement) {
      case Movement::broadcast:
        result = nvshmem->broadcast(team, to, from, nbytes, root, stream);
        break;
      case Movement::all_gather:
        result = nvshmem->all_gather(team, to, from, nbytes, stream);
        break;
      case Movement::all_to_all:
        result = nvshmem->all_to_all(team, to, from, nbytes, stream);
        break;
    }
  }
  if (result == 0) return;
  throw Error(ErrorKind::backend_unavailable, "NVSHMEM refused a collective (result ", result, ")");
}

void put_on_stream(Session& session, const Transfer& transfer, int pe) {
  const Session::LockedApi nvshmem(session);
  nvshmem->put(transfer.to, transfer.from, transfer.nbytes, pe, transfer.stream);
  // Otherwise an idle device could have data in flight, to a block that is about to be reused.
  if (!session.mapped()[static_cast<std::size_t>(pe)]) nvshmem->quiet(transfer.stream);
}

void get_on_stream(Session& session, const Transfer& transfer, int pe) {
  Session::LockedApi(session)->get(transfer.to, transfer.from, transfer.nbytes, pe,
                                   transfer.stream);
}

}  // namespace symmem::collectives

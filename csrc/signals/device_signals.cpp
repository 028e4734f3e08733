#include "signals/device_signals.hpp"

#include <algorithm>

namespace symmem::signals {
namespace {

using nvshmem::Session;

constexpr std::size_t kMostThreads = 256;

}  // namespace

DeviceSignals::DeviceSignals(const Lease& lease, const Rendezvous& rendezvous, std::int64_t channel,
                             nvshmem::Stream stream, const char* site, Caller& caller)
    : lease_(lease),
      mapping_(static_cast<const nvshmem::CudaMapping&>(*rendezvous.mapping)),
      session_(*mapping_.session),
      group_(lease.heap().claim_channel(lease, rendezvous, channel)),
      rank_(static_cast<std::size_t>(group_->rank())),
      stream_(stream),
      job_() {
  job_.pads = static_cast<std::byte* const*>(mapping_.pads_on_device);
  job_.workspace = &session_.workspace();
  job_.status_page = session_.device().status_page_on_device();
  job_.ranks = static_cast<std::uint32_t>(group_->size());
  job_.wait.site = site;
  job_.wait.timeout_ns = nvshmem::in_nanoseconds(caller.timeout());
  job_.wait.channel = static_cast<std::uint32_t>(channel);
  job_.wait.rank = static_cast<std::uint32_t>(rank_);
  caller.will_block();  // A launch waits while the stream's queue is full.
}

void DeviceSignals::put(std::size_t receiver) {
  prepare("put_signal", !mapping_.pads[receiver]);
  send(receiver, /*opens_barrier=*/false);
}

void DeviceSignals::wait(std::size_t sender) {
  prepare("wait_signal", !mapping_.pads[sender]);
  receive(sender);
}

void DeviceSignals::barrier() {
  const bool one_kernel = mapping_.all_mapped || mapping_.network_channels.empty();
  prepare("barrier", !one_kernel);
  group_->check_not_poisoned();
  const std::size_t ranks = job_.ranks;
  if (one_kernel) {
    if (ranks > 1) launch(DeviceJob::kPut | DeviceJob::kTake, 0, ranks);
    return;
  }
  // Each network signal is a launch of its own, so this takes log(ranks) of them, by dissemination.
  for (std::size_t distance = 1; distance < ranks; distance *= 2) {
    send((rank_ + distance) % ranks, /*opens_barrier=*/distance == 1);
    receive((rank_ + ranks - distance) % ranks);
  }
}

void DeviceSignals::prepare(const char* call, bool uses_network) {
  job_.wait.call = call;
  session_.pin(session_.device().capture_on(stream_), std::array{&lease_}, job_.wait.site);
  if (!uses_network) return session_.check_faults();
  session_.check_usable();
  if (session_.limited()) {
    throw Error(ErrorKind::backend_unavailable, call,
                " cannot cross the network while ranks share a GPU without MPS");
  }
  const std::size_t channels =
      mapping_.network_channels.size() / sizeof(NetworkChannel) / session_.workspaces().size();
  if (job_.wait.channel >= channels) {
    throw Error(ErrorKind::invalid_argument, "channel is ", job_.wait.channel,
                ", but only channels 0 to ", channels - 1, " cross the network");
  }
}

/// Channels are indexed by PE, not by rank in the group, so a pair's counts outlast any group.
NetworkChannel* DeviceSignals::channel_to(std::size_t peer) const noexcept {
  return reinterpret_cast<NetworkChannel*>(mapping_.network_channels.data()) +
         (job_.wait.channel * session_.workspaces().size()) + mapping_.pes[peer];
}

void DeviceSignals::launch(std::uint32_t steps, std::size_t first_peer, std::size_t end_peer) {
  job_.steps = steps;
  job_.first_peer = static_cast<std::uint32_t>(first_peer);
  job_.end_peer = static_cast<std::uint32_t>(end_peer);
  job_.network = mapping_.pads[first_peer] ? nullptr : channel_to(first_peer);
  const auto threads = static_cast<unsigned>(std::min(end_peer - first_peer, kMostThreads));
  session_.device().launch(nvshmem::Kernel::signal, {1, threads}, &job_, stream_);
}

// NVSHMEM names remote memory by the matching local address. So in both of these, a put to
// `channel_to(rank_)` writes the peer's channel to this rank. The last quiet means that once this
// device is idle, nothing of ours is still in flight.

void DeviceSignals::send(std::size_t receiver, bool opens_barrier) {
  const bool remote = !mapping_.pads[receiver];
  // What the user's kernels have sent must arrive before the signal does, by whatever route.
  if (remote || opens_barrier) Session::LockedApi(session_)->quiet(stream_);
  launch(DeviceJob::kPut, receiver, receiver + 1);
  if (!remote) return;
  const Session::LockedApi nvshmem(session_);
  nvshmem->put(&channel_to(rank_)->peer_sent, &channel_to(receiver)->sent, sizeof(std::uint32_t),
               mapping_.pes[receiver], stream_);
  nvshmem->quiet(stream_);
}

void DeviceSignals::receive(std::size_t sender) {
  launch(DeviceJob::kTake, sender, sender + 1);
  if (mapping_.pads[sender]) return;
  session_.see_network_writes(&channel_to(sender)->peer_sent, stream_);
  const Session::LockedApi nvshmem(session_);
  nvshmem->put(&channel_to(rank_)->peer_taken, &channel_to(sender)->taken, sizeof(std::uint32_t),
               mapping_.pes[sender], stream_);
  nvshmem->quiet(stream_);
}

}  // namespace symmem::signals

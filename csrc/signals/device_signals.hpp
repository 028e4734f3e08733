// Signals and barriers over the signal pads of one CUDA allocation, queued on a stream.
#pragma once

#include "nvshmem/backend.hpp"
#include "signals/device_job.hpp"

namespace symmem::signals {

/// An object serves one call, which only queues work, so a timeout stops the device. The caller has
/// checked that ranks are in the group. `site` must live as long as the process.
class DeviceSignals {
 public:
  DeviceSignals(const Lease& lease, const Rendezvous& rendezvous, std::int64_t channel,
                nvshmem::Stream stream, const char* site, Caller& caller);

  void put(std::size_t receiver);
  void wait(std::size_t sender);
  void barrier();

 private:
  void prepare(const char* call, bool uses_network);
  [[nodiscard]] NetworkChannel* channel_to(std::size_t peer) const noexcept;
  void launch(std::uint32_t steps, std::size_t first_peer, std::size_t end_peer);
  void send(std::size_t receiver, bool opens_barrier);
  void receive(std::size_t sender);

  const Lease& lease_;
  const nvshmem::CudaMapping& mapping_;
  nvshmem::Session& session_;
  const std::shared_ptr<Group> group_;
  const std::size_t rank_;
  nvshmem::Stream stream_;
  DeviceJob job_;
};

}  // namespace symmem::signals

// Valued signals, waits and atomics on the words of a CUDA allocation, queued on a stream.
#pragma once

#include "nvshmem/backend.hpp"
#include "signals/device_job.hpp"

namespace symmem::signals {

/// An object serves one call, which only queues work, so a timeout stops the device. `place` is
/// aligned and has a rendezvous. `site` must live as long as the process.
class DeviceWord {
 public:
  DeviceWord(const SymmetricAddress& place, nvshmem::Stream stream, const char* site,
             Caller& caller);

  /// Throws if `update` would, so that a caller can find out before it queues anything else.
  void check(std::size_t peer, Update::Kind kind) const;

  /// `old` is device memory for the old value, and null for a signal.
  void update(std::size_t size, std::size_t peer, const Update& update, std::byte* old) const;

  void wait(const Condition& condition) const;

 private:
  void update_through_nvshmem(std::size_t size, int pe, const Update& update, std::byte* old) const;

  const SymmetricAddress& place_;
  const nvshmem::CudaMapping& mapping_;
  nvshmem::Session& session_;
  const bool networked_;  // Whether any rank of the world lacks addresses for another.
  nvshmem::Stream stream_;
  const char* site_;
  Caller& caller_;
};

}  // namespace symmem::signals

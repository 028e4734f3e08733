// Keeps a rank's uses of its workspace in the order of their calls, whichever streams they are on.
#pragma once

#include "nvshmem/device.hpp"

namespace symmem::nvshmem {

/// A graph cannot depend on work outside it, so the calls in a capture are ordered only among
/// themselves. Thread-safe.
class Turns {
 public:
  explicit Turns(Device& device)
      : device_(device), eager_{device.take_event()}, captured_{device.take_event()} {}

  /// `queue` puts work on `stream`, which `capture` describes.
  template <class Queue>
  void take(Stream stream, const std::optional<Capture>& capture, const Queue& queue) {
    const std::scoped_lock lock(mutex_);
    Last& last = capture ? captured_ : eager_;
    const std::optional<std::uint64_t> graph = capture ? capture->id : 0;
    if (last.graph == graph && last.stream != stream) device_.follow(last.end, stream);
    queue();
    device_.record(last.end, stream);
    last = {last.end, stream, graph};
  }

 private:
  struct Last {
    Event end;
    Stream stream = nullptr;
    std::optional<std::uint64_t>
        graph{};  ///< 0 outside a capture, and empty before the first turn.
  };

  Device& device_;
  std::mutex mutex_;  // Guards the rest. Held while work is queued.
  Last eager_;
  Last captured_;
};

}  // namespace symmem::nvshmem

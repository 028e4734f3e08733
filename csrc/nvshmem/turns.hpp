// Keeps the calls that share a part of the workspace in the order in which the host issued them,
// whichever streams they are on. A captured call is issued when its graph is replayed.
#pragma once

#include <map>

#include "nvshmem/device.hpp"

namespace symmem::nvshmem {

/// A turn is one call's use of a part of the workspace; events order the turns. Thread-safe.
class Turns {
 public:
  /// The parts of the workspace that a call may use.
  struct Resources {
    std::optional<std::uint8_t> lane{};
    bool staging = false;
  };

  explicit Turns(Device& device) noexcept : device_(device) {}

  /// Runs `queue`, which puts work on `stream`, after all earlier turns at the same resources.
  template <class Queue>
  void take(Resources parts, Stream stream, const std::optional<Capture>& capture,
            const Queue& queue) {
    const std::scoped_lock lock(mutex_);
    if (parts.lane) begin(lanes_.at(*parts.lane), stream, capture);
    if (parts.staging) begin(staging_, stream, capture);
    queue();
    if (parts.lane) end(lanes_.at(*parts.lane), stream, capture);
    if (parts.staging) end(staging_, stream, capture);
  }

 private:
  /// The event at the end of the latest turn, and the stream on which that turn ran.
  struct Latest {
    Event end = nullptr;
    std::optional<Stream> stream{};  ///< Empty before the first turn.
  };

  /// The turns that one graph has captured.
  struct InGraph {
    std::weak_ptr<void> graph;  ///< It expires with the graph.
    Latest latest;
    GraphNode announcement = nullptr;  ///< The last node that records the sequence's event.
  };

  /// All turns at one part of the workspace.
  struct Sequence {
    Latest latest;              ///< Replays record its event too, unseen by the host.
    bool was_captured = false;  ///< If so, a replay may have come after `latest`.
    std::map<std::uint64_t, InGraph> graphs;
  };

  void begin(Sequence& sequence, Stream stream, const std::optional<Capture>& capture);
  void end(Sequence& sequence, Stream stream, const std::optional<Capture>& capture);
  InGraph& part_in_graph(Sequence& sequence, const Capture& capture);

  Device& device_;
  std::mutex mutex_;  // Guards the rest. Held while work is queued.
  std::array<Sequence, kLanes> lanes_;
  Sequence staging_;
};

}  // namespace symmem::nvshmem

// A graph joins a sequence through nodes that wait for its event and record it. CUDA ties those to
// the event's state at the time of the launch, which is how NCCL too mixes graphs with eager calls.
#include "nvshmem/turns.hpp"

namespace symmem::nvshmem {

void Turns::begin(Sequence& sequence, Stream stream, const std::optional<Capture>& capture) {
  Latest& eager = sequence.latest;
  if (!eager.end) eager.end = device_.new_event();
  if (!capture) {
    if (sequence.was_captured || eager.stream.value_or(stream) != stream)
      device_.wait_for_event(eager.end, stream);
    return;
  }
  sequence.was_captured = true;
  const Latest& captured = part_in_graph(sequence, *capture).latest;
  if (!captured.stream) {
    device_.wait_for_event_at_replay(eager.end, stream);
  } else if (captured.stream != stream) {
    device_.wait_for_event(captured.end, stream);
  }
}

void Turns::end(Sequence& sequence, Stream stream, const std::optional<Capture>& capture) {
  Latest* latest = &sequence.latest;
  if (capture) {
    // Nobody knows which of a graph's turns is its last, so each announces its end.
    InGraph& part = part_in_graph(sequence, *capture);
    part.announcement = device_.record_at_replay(sequence.latest.end, stream, part.announcement);
    latest = &part.latest;
  }
  device_.record(latest->end, stream);
  latest->stream = stream;
}

Turns::InGraph& Turns::part_in_graph(Sequence& sequence, const Capture& capture) {
  if (const auto known = sequence.graphs.find(capture.id); known != sequence.graphs.end())
    return known->second;
  std::erase_if(sequence.graphs, [&](const auto& entry) {
    const bool destroyed = entry.second.graph.expired();
    if (destroyed) device_.give_back(entry.second.latest.end);
    return destroyed;
  });
  const auto token = std::make_shared<char>();
  device_.keep_with(capture, token);
  return sequence.graphs[capture.id] = {token, {device_.take_event()}};
}

}  // namespace symmem::nvshmem

// What the backend for CUDA tensors needs of symmem._C, beyond the EngineTable.
#pragma once

#include "capi/engine_table.hpp"

namespace symmem::capi {

struct Completion;  ///< symmem._C's own: see engine/gpu/completion.hpp.

/// Any thread may call these, with or without the GIL, unless noted.
struct GpuTable {
  /// Changes whenever this file does.
  static constexpr std::uint32_t kVersion = 2;
  std::uint32_t version;

  bool (*is_in_gpu_heap)(const void* address) noexcept;

  /// Queues the call behind the current stream's work: on `side_stream`, or if that is 0 on the
  /// current stream itself. `group` is a _C.Group, and so it needs the GIL. `device` is the
  /// tensors' index, or -1. `completion` may be null if nothing will wait.
  Thrown* (*launch)(void* group, const Call* call, int device, std::uintptr_t side_stream,
                    Completion** completion) noexcept;

  /// As `launch`, with nothing to launch: `side_stream` only takes a place among the group's calls.
  Thrown* (*take_empty_turn)(void* group, std::uintptr_t side_stream,
                             Completion** completion) noexcept;

  /// Makes this thread's current stream wait.
  Thrown* (*hold_up)(Completion* completion) noexcept;
  Thrown* (*await)(Completion* completion, double timeout) noexcept;
  Thrown* (*done)(Completion* completion, bool* answer) noexcept;
  void (*drop)(Completion* completion) noexcept;
};

}  // namespace symmem::capi

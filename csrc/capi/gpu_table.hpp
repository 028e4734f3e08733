// What the backend for CUDA tensors needs of symmem._C, beyond the EngineTable.
#pragma once

#include "capi/engine_table.hpp"

namespace symmem::capi {

struct Completion;  ///< symmem._C's own: see engine/gpu/completion.hpp.

/// Any thread may call these, with or without the GIL, unless noted.
struct GpuTable {
  /// Changes whenever this file does.
  static constexpr std::uint32_t kVersion = 3;
  std::uint32_t version;

  bool (*is_in_gpu_heap)(const void* address) noexcept;

  /// Queues the call behind the current stream's work: on `side_stream`, or if that is 0 on the
  /// current stream itself. `group` is a _C.Group, and so it needs the GIL. `device` is the
  /// tensors' index, or -1. `completion` may be null if nothing will wait.
  Exception* (*launch)(void* group, const CollectiveArgs* call, int device,
                       std::uintptr_t side_stream, Completion** completion) noexcept;

  /// As `launch`, with nothing to launch: `side_stream` only takes a place among the group's calls.
  Exception* (*take_empty_turn)(void* group, std::uintptr_t side_stream,
                                Completion** completion) noexcept;

  // As the methods of a CUDA event. `synchronize` also reports what the kernels have found wrong.
  Exception* (*block_current_stream)(Completion* completion) noexcept;
  Exception* (*synchronize)(Completion* completion, double timeout) noexcept;
  Exception* (*query)(Completion* completion, bool* answer) noexcept;
  void (*drop)(Completion* completion) noexcept;
};

}  // namespace symmem::capi

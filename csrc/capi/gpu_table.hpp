// The C interface through which the c10d backend reaches the CUDA kernels in symmem._C.
#pragma once

#include "capi/engine_table.hpp"

namespace symmem::capi {

struct Completion;  ///< This is opaque: see engine/gpu/completion.hpp.

/// Any thread may call these, with or without the GIL, unless noted.
struct GpuTable {
  /// The version must rise whenever a layout or a meaning in this file changes.
  static constexpr std::uint32_t kVersion = 3;
  std::uint32_t version;

  bool (*is_in_gpu_heap)(const void* address) noexcept;

  /// Queues the call behind the current stream's work: on `side_stream`, or if that is 0 on the
  /// current stream itself. `group` is a _C.Group, so the caller must hold the GIL. `device` is the
  /// tensors' index, or -1. `completion` may be null if nothing will wait.
  Exception* (*launch)(void* group, const CollectiveArgs* call, int device,
                       std::uintptr_t side_stream, Completion** completion) noexcept;

  /// Orders `side_stream` among the group's calls as `launch` would, but launches nothing.
  Exception* (*take_empty_turn)(void* group, std::uintptr_t side_stream,
                                Completion** completion) noexcept;

  // These work as a CUDA event's methods do. `synchronize` also reports the kernels' faults.
  Exception* (*block_current_stream)(Completion* completion) noexcept;
  Exception* (*synchronize)(Completion* completion, double timeout) noexcept;
  Exception* (*query)(Completion* completion, bool* answer) noexcept;
  void (*drop)(Completion* completion) noexcept;
};

}  // namespace symmem::capi

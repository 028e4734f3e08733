// The C interface through which the bridge calls symmem._C. The two are built at different times,
// perhaps by different compilers, so only C types cross, and no exception does.
#pragma once

#include <cstddef>
#include <cstdint>

namespace symmem::capi {

/// An owned reference to the Python exception that a call ended in; null if it succeeded.
using OwnedException = void*;

/// An error that has not been made a Python exception, since that takes the GIL.
struct DeferredError {
  void* type;           ///< The exception's class, which lives for good. Null if there is no error.
  const char* message;  ///< The text lasts until this thread's next call.
};

/// Describes an allocation's rendezvous in one group, and keeps the allocation active until `drop`.
struct HandleInfo {
  std::uint64_t allocation;  ///< This and `group` identify the rendezvous while it exists.
  const void* group;
  int rank;
  int world_size;
  int device_index;  ///< -1 on the CPU.
  std::size_t buffer_size;
  std::size_t offset;
  const int* world_ranks;
  void* const* buffers;
  void* const* pads;
  void** buffers_on_device;
  void** pads_on_device;
};

enum class Signal : std::uint8_t { barrier, put, wait };

/// Any thread may call these, with or without the GIL. Unless they say otherwise, those that
/// cannot fail never take it, and never wait for a peer.
struct Table {
  /// The version must rise whenever a layout or a meaning in this file changes.
  static constexpr std::uint32_t kVersion = 4;
  std::uint32_t version;

  /// `group`, which may be null, is the one that a rendezvous without a name means.
  OwnedException (*allocate)(const char* device_type, int device_index, std::size_t nbytes,
                             std::size_t pad_size, const char* group, void** data);

  /// Allocates under `use_mem_pool(capture=True)`. torch may hold a lock of its own, for which a
  /// thread that has the GIL is waiting, so this neither takes the GIL nor gives it up. The
  /// allocation gets the line that `note_site`, which does take it, last found on this thread. In a
  /// forked child, which has none of its parent's pools, `data` is left alone.
  DeferredError (*allocate_captured)(bool on_gpu, std::size_t nbytes, void* stream,
                                     void** data) noexcept;
  void (*note_site)() noexcept;

  void (*release)(void* data) noexcept;
  bool (*release_if_ours)(void* data) noexcept;

  /// The size of the active allocation that includes `address`, or -1.
  std::int64_t (*size_at)(const void* address) noexcept;

  /// Leaves `joined` alone, and does not communicate, if `address` is not symmetric.
  OwnedException (*rendezvous)(const void* address, const char* group, const HandleInfo** joined);
  void (*drop)(const HandleInfo* joined) noexcept;

  /// Fails unless the pointers may be used, and the pads have `pad_size` bytes.
  OwnedException (*check)(const HandleInfo* joined, std::size_t pad_size);

  OwnedException (*signal)(const HandleInfo* joined, Signal signal, int peer, int channel,
                           std::size_t timeout_ms);

  /// On a machine with multicast, the first call for a subgroup's ranks is collective.
  OwnedException (*multicast)(const HandleInfo* joined, void** address);
};

}  // namespace symmem::capi

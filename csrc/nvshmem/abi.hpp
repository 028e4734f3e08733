// The parts of the CUDA driver, NVML and NVSHMEM's host library that symmem calls, declared here so
// that building needs none. tests/backends/nvshmem checks all of it against NVIDIA's headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace symmem::nvshmem {

using Address = unsigned long long;  ///< CUdeviceptr.
using Context = struct OpaqueContext*;
using Event = struct OpaqueEvent*;
using Function = struct OpaqueFunction*;
using Graph = struct OpaqueGraph*;
using GraphNode = struct OpaqueGraphNode*;
using Module = struct OpaqueModule*;
using Stream = struct OpaqueStream*;
using UserObject = struct OpaqueUserObject*;

constexpr int kNotReady = 600;
constexpr int kCaptureImplicit = 906;
constexpr int kOutOfMemory = 2;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kMultiprocessors = 16;
constexpr int kHasVirtualMemory = 102;
constexpr int kHasRdmaWithVirtualMemory = 110;
constexpr int kLinkHasAtomics = 3;
constexpr int kMostThreadsInBlock = 0;
constexpr unsigned kDestructorIsAsynchronous = 1;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kNotCapturing = 0;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr unsigned kWaitIsExternal = 1;
constexpr unsigned kHostMemoryMapped = 2;

// X(member, symbol, signature). None of the symbols is a per-thread-stream variant, because stream
// 0 is the legacy default stream to torch.
// clang-format off
#define SYMMEM_DRIVER_CALLS(X)                                                                    \
  X(init, cuInit, int(unsigned))                                                                  \
  X(version, cuDriverGetVersion, int(int*))                                                       \
  X(error_name, cuGetErrorName, int(int, const char**))                                           \
  X(device, cuDeviceGet, int(int*, int))                                                          \
  X(device_attribute, cuDeviceGetAttribute, int(int*, int, int))                                  \
  X(device_name, cuDeviceGetName, int(char*, int, int))                                           \
  X(device_bus, cuDeviceGetPCIBusId, int(char*, int, int))                                        \
  X(device_at_bus, cuDeviceGetByPCIBusId, int(int*, const char*))                                 \
  X(link_attribute, cuDeviceGetP2PAttribute, int(int*, int, int, int))                            \
  X(device_memory, cuDeviceTotalMem_v2, int(std::size_t*, int))                                   \
  X(retain_context, cuDevicePrimaryCtxRetain, int(Context*, int))                                 \
  X(release_context, cuDevicePrimaryCtxRelease_v2, int(int))                                      \
  X(push_context, cuCtxPushCurrent_v2, int(Context))                                              \
  X(pop_context, cuCtxPopCurrent_v2, int(Context*))                                               \
  X(synchronize_context, cuCtxSynchronize, int())                                                 \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int(int*))                          \
  X(memory_info, cuMemGetInfo_v2, int(std::size_t*, std::size_t*))                                \
  X(address_range, cuMemGetAddressRange_v2, int(Address*, std::size_t*, Address))                 \
  X(allocate, cuMemAlloc_v2, int(Address*, std::size_t))                                          \
  X(free, cuMemFree_v2, int(Address))                                                             \
  X(allocate_on_stream, cuMemAllocAsync, int(Address*, std::size_t, Stream))                      \
  X(free_on_stream, cuMemFreeAsync, int(Address, Stream))                                         \
  X(allocate_host, cuMemHostAlloc, int(void**, std::size_t, unsigned))                            \
  X(free_host, cuMemFreeHost, int(void*))                                                         \
  X(host_on_device, cuMemHostGetDevicePointer_v2, int(Address*, void*, unsigned))                 \
  X(set_bytes, cuMemsetD8Async, int(Address, unsigned char, std::size_t, Stream))                 \
  X(upload, cuMemcpyHtoDAsync_v2, int(Address, const void*, std::size_t, Stream))                 \
  X(copy, cuMemcpyDtoDAsync_v2, int(Address, Address, std::size_t, Stream))                       \
  X(create_stream, cuStreamCreate, int(Stream*, unsigned))                                        \
  X(destroy_stream, cuStreamDestroy_v2, int(Stream))                                              \
  X(query_stream, cuStreamQuery, int(Stream))                                                     \
  X(synchronize_stream, cuStreamSynchronize, int(Stream))                                         \
  X(capture_info, cuStreamGetCaptureInfo_v2,                                                      \
    int(Stream, int*, std::uint64_t*, Graph*, const GraphNode**, std::size_t*))                   \
  X(create_user_object, cuUserObjectCreate,                                                       \
    int(UserObject*, void*, void (*)(void*), unsigned, unsigned))                                 \
  X(release_user_object, cuUserObjectRelease, int(UserObject, unsigned))                          \
  X(retain_in_graph, cuGraphRetainUserObject, int(Graph, UserObject, unsigned, unsigned))         \
  X(add_record_node, cuGraphAddEventRecordNode,                                                   \
    int(GraphNode*, Graph, const GraphNode*, std::size_t, Event))                                 \
  X(wait_for_event, cuStreamWaitEvent, int(Stream, Event, unsigned))                              \
  X(create_event, cuEventCreate, int(Event*, unsigned))                                           \
  X(destroy_event, cuEventDestroy_v2, int(Event))                                                 \
  X(record_event, cuEventRecord, int(Event, Stream))                                              \
  X(query_event, cuEventQuery, int(Event))                                                        \
  X(load_module, cuModuleLoadData, int(Module*, const void*))                                     \
  X(unload_module, cuModuleUnload, int(Module))                                                   \
  X(function, cuModuleGetFunction, int(Function*, Module, const char*))                           \
  X(function_attribute, cuFuncGetAttribute, int(int*, int, Function))                             \
  X(launch, cuLaunchKernel, int(Function, unsigned, unsigned, unsigned, unsigned, unsigned,       \
                                unsigned, unsigned, Stream, void**, void**))

// Drivers before CUDA 12.5 lack these.
#define SYMMEM_NEWER_DRIVER_CALLS(X)                                                              \
  X(record_all_streams, cuCtxRecordEvent, int(Context, Event))                                    \
  X(all_streams_wait, cuCtxWaitEvent, int(Context, Event))
// clang-format on

using NvmlDevice = struct OpaqueNvmlDevice*;

constexpr int kPeerAtomics = 3;  ///< NVML_P2P_CAPS_INDEX_ATOMICS.
constexpr int kPeerStatusOk = 0;
constexpr int kPeerStatusUnknown = 6;
constexpr int kFabricCompleted = 3;

struct FabricInfo {
  unsigned version = (2 * 0x1000000) + 36;
  std::array<unsigned char, 16> cluster{};
  int status = 0;
  unsigned clique = 0;
  unsigned char state = 0;
  unsigned health = 0;
};

// clang-format off
#define SYMMEM_NVML_CALLS(X)                                                                      \
  X(init, nvmlInit_v2, int())                                                                     \
  X(error_string, nvmlErrorString, const char*(int))                                              \
  X(device_at_bus, nvmlDeviceGetHandleByPciBusId_v2, int(const char*, NvmlDevice*))               \
  X(peer_status, nvmlDeviceGetP2PStatus, int(NvmlDevice, NvmlDevice, int, int*))

// Older drivers lack this, and NVSHMEM then uses no fabric.
#define SYMMEM_NEWER_NVML_CALLS(X)                                                                \
  X(fabric_info, nvmlDeviceGetGpuFabricInfoV, int(NvmlDevice, FabricInfo*))
// clang-format on

using Team = std::int32_t;
constexpr Team kWorldTeam = 0;
constexpr Team kSharedTeam = 1;
constexpr Team kNodeTeam = 2;

constexpr unsigned kInitWithUniqueId = 8;
constexpr long kTeamConfigHasUniqueId = 2;
constexpr int kAtLeast = 5;  ///< NVSHMEM_CMP_GE.
constexpr int kSignalSet = 9;
constexpr int kSignalAdd = 10;

/// What nvshmemx_init_status returns. Two ranks on one card without MPS are `limited`.
enum class InitStatus : std::uint8_t { none, bootstrapped, ready, limited, shared_card };

/// Each structure opens with its version and size. Later releases still take these versions.
constexpr int version_field(int version, int size) { return (version * 0x10000) + size; }

struct UniqueId {
  int version = version_field(1, 128);
  std::array<char, 124> opaque{};
};

struct InitAttributes {
  int version = version_field(1, 144);
  void* mpi_communicator = nullptr;
  struct {
    int version = version_field(1, 128);
    struct {
      int version = version_field(1, 24);
      const UniqueId* id = nullptr;
      int rank = -1;
      int ranks = -1;
    } unique_id;
    std::array<char, 96> unused{};
  } arguments;
};

struct TeamConfig {
  int version = version_field(2, 64);
  int contexts = -1;
  std::uint64_t unique_id = 0;
  std::array<char, 48> unused{};
};

// clang-format off
#define SYMMEM_NVSHMEM_CALLS(X)                                                                   \
  X(version, nvshmemx_vendor_get_version_info, void(int*, int*, int*))                            \
  X(status, nvshmemx_init_status, int())                                                          \
  X(unique_id, nvshmemx_get_uniqueid, int(UniqueId*))                                             \
  X(set_unique_id, nvshmemx_set_attr_uniqueid_args,                                               \
    int(int, int, const UniqueId*, InitAttributes*))                                              \
  X(init, nvshmemx_hostlib_init_attr, int(unsigned, InitAttributes*))                             \
  X(finalize, nvshmemx_hostlib_finalize, void())                                                  \
  X(my_pe, nvshmem_my_pe, int())                                                                  \
  X(n_pes, nvshmem_n_pes, int())                                                                  \
  X(malloc, nvshmem_malloc, void*(std::size_t))                                                   \
  X(free, nvshmem_free, void(void*))                                                              \
  X(pointer, nvshmem_ptr, void*(const void*, int))                                                \
  X(multicast_pointer, nvshmemx_mc_ptr, void*(Team, const void*))                                 \
  X(team_size, nvshmem_team_n_pes, int(Team))                                                     \
  X(team_unique_id, nvshmemx_team_get_uniqueid, int(std::uint64_t*))                              \
  X(create_team, nvshmemx_team_init, int(Team*, TeamConfig*, long, int, int))                     \
  X(destroy_team, nvshmem_team_destroy, void(Team))                                               \
  X(put, nvshmemx_putmem_on_stream, void(void*, const void*, std::size_t, int, Stream))           \
  X(get, nvshmemx_getmem_on_stream, void(void*, const void*, std::size_t, int, Stream))           \
  X(signal, nvshmemx_signal_op_on_stream, void(std::uint64_t*, std::uint64_t, int, int, Stream))  \
  X(init_module, nvshmemx_cumodule_init, int(Module))                                             \
  X(finalize_module, nvshmemx_cumodule_finalize, int(Module))                                     \
  X(quiet, nvshmemx_quiet_on_stream, void(Stream))                                                \
  X(wait_until, nvshmemx_int32_wait_until_on_stream,                                              \
    void(std::int32_t*, int, std::int32_t, Stream))                                               \
  X(barrier, nvshmemx_barrier_on_stream, int(Team, Stream))                                       \
  X(broadcast, nvshmemx_broadcastmem_on_stream,                                                   \
    int(Team, void*, const void*, std::size_t, int, Stream))                                      \
  X(all_gather, nvshmemx_fcollectmem_on_stream, int(Team, void*, const void*, std::size_t, Stream)) \
  X(all_to_all, nvshmemx_alltoallmem_on_stream, int(Team, void*, const void*, std::size_t, Stream))
// clang-format on

template <class Prototype>
using Pointer = Prototype*;

// NOLINTNEXTLINE(bugprone-macro-parentheses): these are a type and a name.
#define SYMMEM_MEMBER(member, symbol, ...) Pointer<__VA_ARGS__> member = nullptr;
struct DriverCalls {
  SYMMEM_DRIVER_CALLS(SYMMEM_MEMBER)
  SYMMEM_NEWER_DRIVER_CALLS(SYMMEM_MEMBER)
};
struct NvmlCalls {
  SYMMEM_NVML_CALLS(SYMMEM_MEMBER)
  SYMMEM_NEWER_NVML_CALLS(SYMMEM_MEMBER)
};
struct NvshmemCalls {
  SYMMEM_NVSHMEM_CALLS(SYMMEM_MEMBER)
};
#undef SYMMEM_MEMBER

}  // namespace symmem::nvshmem

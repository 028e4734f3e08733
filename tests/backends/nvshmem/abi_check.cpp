// Compiles only if csrc/nvshmem/abi.hpp agrees with NVIDIA's headers.
#include ABI_HEADER

#include <cuda.h>
#include <nvml.h>
#include <nvshmem_host.h>

#include <type_traits>

namespace ours = symmem::nvshmem;

template <class T>
concept Complete = requires { sizeof(T); };

template <class T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

/// Whether the two types are passed alike, and point to things that are.
template <class Ours, class Theirs>
constexpr bool alike() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else if constexpr (Complete<Ours> && Complete<Theirs>) {
    return sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs) &&
           Number<Ours> == Number<Theirs> && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  } else {
    return !Complete<Ours> && !Complete<Theirs> && std::is_void_v<Ours> == std::is_void_v<Theirs>;
  }
}

template <class OurResult, class... Ours, class TheirResult, class... Theirs>
constexpr bool alike(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
  return alike<OurResult, TheirResult>() && (alike<Ours, Theirs>() && ...);
}

#define CHECK(member, symbol, ...) \
  static_assert(alike(ours::Pointer<__VA_ARGS__>{}, &symbol), #symbol);
namespace symmem::nvshmem {
SYMMEM_DRIVER_CALLS(CHECK)
SYMMEM_NEWER_DRIVER_CALLS(CHECK)
SYMMEM_NVML_CALLS(CHECK)
SYMMEM_NEWER_NVML_CALLS(CHECK)
SYMMEM_NVSHMEM_CALLS(CHECK)
}  // namespace symmem::nvshmem

static_assert(ours::kNotReady == CUDA_ERROR_NOT_READY);
static_assert(ours::kCaptureImplicit == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
static_assert(ours::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(ours::kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(ours::kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(ours::kMultiprocessors == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(ours::kHasVirtualMemory == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
static_assert(ours::kHasRdmaWithVirtualMemory ==
              CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
static_assert(ours::kLinkHasAtomics == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED);
static_assert(ours::kMostThreadsInBlock == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
static_assert(ours::kDestructorIsAsynchronous == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
static_assert(ours::kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(ours::kNotCapturing == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(ours::kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(ours::kEventWithoutTiming == CU_EVENT_DISABLE_TIMING);
static_assert(ours::kWaitIsExternal == CU_EVENT_WAIT_EXTERNAL);
static_assert(ours::kHostMemoryMapped == CU_MEMHOSTALLOC_DEVICEMAP);

static_assert(ours::kPeerAtomics == NVML_P2P_CAPS_INDEX_ATOMICS);
static_assert(ours::kPeerStatusOk == NVML_P2P_STATUS_OK);
static_assert(ours::kPeerStatusUnknown == NVML_P2P_STATUS_UNKNOWN);
static_assert(ours::kFabricCompleted == NVML_GPU_FABRIC_STATE_COMPLETED);
static_assert(ours::FabricInfo{}.version == nvmlGpuFabricInfo_v2);
static_assert(offsetof(ours::FabricInfo, cluster) == offsetof(nvmlGpuFabricInfo_v2_t, clusterUuid));
static_assert(offsetof(ours::FabricInfo, clique) == offsetof(nvmlGpuFabricInfo_v2_t, cliqueId));
static_assert(offsetof(ours::FabricInfo, state) == offsetof(nvmlGpuFabricInfo_v2_t, state));

static_assert(ours::kWorldTeam == NVSHMEM_TEAM_WORLD);
static_assert(ours::kSharedTeam == NVSHMEM_TEAM_SHARED);
static_assert(ours::kNodeTeam == NVSHMEMX_TEAM_NODE);
static_assert(ours::kInitWithUniqueId == NVSHMEMX_INIT_WITH_UNIQUEID);
static_assert(ours::kTeamConfigHasUniqueId == NVSHMEM_TEAM_CONFIG_MASK_UNIQUEID);
static_assert(ours::kAtLeast == NVSHMEM_CMP_GE);
static_assert(ours::kSignalSet == NVSHMEM_SIGNAL_SET);
static_assert(ours::kSignalAdd == NVSHMEM_SIGNAL_ADD);
static_assert(int(ours::InitStatus::none) == NVSHMEM_STATUS_NOT_INITIALIZED);
static_assert(int(ours::InitStatus::bootstrapped) == NVSHMEM_STATUS_IS_BOOTSTRAPPED);
static_assert(int(ours::InitStatus::ready) == NVSHMEM_STATUS_IS_INITIALIZED);
static_assert(int(ours::InitStatus::limited) == NVSHMEM_STATUS_LIMITED_MPG);
static_assert(int(ours::InitStatus::shared_card) == NVSHMEM_STATUS_FULL_MPG);

constexpr ours::InitAttributes kAttributes;
static_assert(ours::UniqueId{}.version == (1 << 16) + sizeof(nvshmemx_uniqueid_t));
static_assert(kAttributes.version == (1 << 16) + sizeof(nvshmemx_init_attr_t));
static_assert(kAttributes.arguments.version == (1 << 16) + sizeof(nvshmemx_init_args_t));
static_assert(kAttributes.arguments.unique_id.version ==
              (1 << 16) + sizeof(nvshmemx_uniqueid_args_t));
static_assert(offsetof(ours::InitAttributes, arguments) == offsetof(nvshmemx_init_attr_t, args));
static_assert(offsetof(ours::InitAttributes, arguments.unique_id) ==
              offsetof(nvshmemx_init_attr_t, args.uid_args));

constexpr nvshmem_team_config_t kConfig = NVSHMEM_TEAM_CONFIG_INITIALIZER;
static_assert(ours::TeamConfig{}.version == kConfig.version);
static_assert(ours::TeamConfig{}.contexts == kConfig.num_contexts);
static_assert(offsetof(ours::TeamConfig, unique_id) == offsetof(nvshmem_team_config_t, uniqueid));

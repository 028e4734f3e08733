// NVML, which sees the cards that CUDA_VISIBLE_DEVICES hides from CUDA.
#include <cstring>

#include "double.hpp"

namespace {

constexpr int kUninitialized = 1, kInvalidArgument = 2, kNotSupported = 3, kNoPermission = 4;
constexpr int kNotFound = 6, kVersionMismatch = 25;
constexpr int kAtomics = 3, kStatusOk = 0, kStatusNotSupported = 5, kStatusUnknown = 6;

bool initialized = false;
char cards[8];  ///< A device's handle is the address of its element.

struct FabricInfo {
  unsigned version;
  unsigned char cluster[16];
  int status;
  unsigned clique;
  unsigned char state;
  unsigned health;
};

}  // namespace

EXPORT int nvmlInit_v2() { return initialized = true, 0; }

EXPORT const char* nvmlErrorString(int result) {
  return result == kNotSupported ? "Not Supported" : "Unknown Error";
}

EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char* bus, char** device) {
  const int card = card_at(bus);
  if (!initialized) return kUninitialized;
  if (card < 0) return kNotFound;
  if (setting("DOUBLE_CGROUP") && card != only_visible_card()) return kNoPermission;
  return *device = cards + card, 0;
}

/// NVSHMEM maps a peer even if the question about atomics fails, or has no answer.
EXPORT int nvmlDeviceGetP2PStatus(char* from, char* to, int capability, int* status) {
  if (!from || !to || capability != kAtomics) return kInvalidArgument;
  if (setting("DOUBLE_NVML_FAILS")) return kNotSupported;
  if (setting("DOUBLE_NVML_DOES_NOT_KNOW")) return *status = kStatusUnknown, 0;
  return *status = setting("DOUBLE_NO_PEER_ATOMICS") ? kStatusNotSupported : kStatusOk, 0;
}

/// With DOUBLE_FABRIC, that many cards make a clique. A GPU outside any cluster can also have
/// completed its registration, and has a UUID of zeros.
EXPORT int nvmlDeviceGetGpuFabricInfoV(char* device, FabricInfo* info) {
  if (info->version != (sizeof *info | 2 << 24)) return kVersionMismatch;
  const long size = setting("DOUBLE_FABRIC");
  std::memset(info->cluster, size ? 7 : 0, sizeof info->cluster);
  info->clique = size ? unsigned((device - cards) / size) : 0;
  info->status = 0, info->state = 3, info->health = 0;
  return 0;
}

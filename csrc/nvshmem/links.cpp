#include "nvshmem/links.hpp"

#include <optional>

#include "core/error.hpp"
#include "nvshmem/libraries.hpp"

namespace symmem::nvshmem {
namespace {

void check_nvml(int result) {
  if (result != 0)
    throw Error(ErrorKind::backend_unavailable, "NVML failed: ", nvml().error_string(result));
}

NvmlDevice nvml_device(const std::string& bus) {
  NvmlDevice device = nullptr;
  check_nvml(nvml().device_at_bus(bus.c_str(), &device));
  return device;
}

/// CUDA knows only the GPUs that this process can see.
std::optional<bool> ask_cuda(const std::string& own_bus, const std::string& peer_bus) {
  const DriverCalls& cuda = driver();
  int own = 0;
  int peer = 0;
  int has_atomics = 0;
  if (cuda.device_at_bus(&own, own_bus.c_str()) != 0 ||
      cuda.device_at_bus(&peer, peer_bus.c_str()) != 0 ||
      cuda.link_attribute(&has_atomics, kLinkHasAtomics, own, peer) != 0)
    return std::nullopt;
  return has_atomics != 0;
}

/// Throws if NVML cannot tell.
bool ask_nvml(const std::string& own_bus, const std::string& peer_bus) {
  int status = kPeerStatusUnknown;
  check_nvml(
      nvml().peer_status(nvml_device(own_bus), nvml_device(peer_bus), kPeerAtomics, &status));
  if (status == kPeerStatusUnknown)
    throw Error(ErrorKind::backend_unavailable, "NVML does not know");
  return status == kPeerStatusOk;
}

}  // namespace

std::string fabric_of(const std::string& bus) {
  FabricInfo info;
  try {
    if (nvml().fabric_info) check_nvml(nvml().fabric_info(nvml_device(bus), &info));
  } catch (const Error&) {
    return {};
  }
  if (info.state != kFabricCompleted || info.cluster == FabricInfo{}.cluster) return {};
  std::string name = cat(info.clique);
  for (const unsigned byte : info.cluster) name += cat(".", byte);
  return name;
}

std::string why_no_atomics(const std::string& own_bus, const std::string& peer_bus) {
  if (own_bus == peer_bus) return {};
  const std::optional<bool> by_cuda = ask_cuda(own_bus, peer_bus);
  try {
    if (by_cuda ? *by_cuda : ask_nvml(own_bus, peer_bus)) return {};
    return "has no atomics, as is usual over PCIe";
  } catch (const Error& error) {
    return cat("is not known to have atomics: CUDA cannot see that GPU, and ", error.what(),
               ". Let each rank see all its host's GPUs, as by unsetting CUDA_VISIBLE_DEVICES");
  }
}

}  // namespace symmem::nvshmem

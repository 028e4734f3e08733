// The few structures of the DLPack 1.x ABI that symmem uses, declared here so that building needs
// neither torch's headers nor DLPack's.
#pragma once

#include <cstdint>

namespace symmem::dlpack {

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Device {
  static constexpr std::int32_t kCpu = 1;
  static constexpr std::int32_t kCuda = 2;
  std::int32_t type;
  std::int32_t index;
};

struct DataType {
  static constexpr std::uint8_t kInt = 0;
  static constexpr std::uint8_t kUnsigned = 1;
  static constexpr std::uint8_t kFloat = 2;
  static constexpr std::uint8_t kBfloat = 4;
  static constexpr std::uint8_t kComplex = 5;
  static constexpr std::uint8_t kBool = 6;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
  bool operator==(const DataType&) const = default;
};

struct Tensor {
  void* data;
  Device device;
  std::int32_t ndim;
  DataType dtype;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct ManagedTensor {
  Version version;
  void* context;
  void (*deleter)(ManagedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

/// The table behind `torch.Tensor.__dlpack_c_exchange_api__`. Each function returns 0, or -1 with
/// a Python exception set.
struct ExchangeApi {
  Version version;
  const ExchangeApi* previous;
  void* allocate;
  void* export_managed;
  int (*import_managed)(ManagedTensor* tensor, void** py_object);
  int (*describe)(void* py_object, Tensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace symmem::dlpack

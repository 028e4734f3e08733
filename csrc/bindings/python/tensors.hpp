// Tensors leave symmem._C through DLPack, whose deleter is the release. Nothing links libtorch.
#pragma once

#include "bindings/bindings.hpp"
#include "bindings/python/dlpack.hpp"
#include "engine/tensor.hpp"

namespace symmem::bindings {

constexpr std::size_t kMaxDimensions = 64;

struct Dtype : engine::ElementType {
  py::handle torch_dtype;
  dlpack::DataType dlpack{};
  /// Whether DLPack has the dtype. If not, `dlpack` is an unsigned integer of the same size.
  bool exact = false;
};

/// These return null for a dtype that Python has not registered. A Dtype is never destroyed.
const Dtype* find_dtype(py::handle torch_dtype) noexcept;
const Dtype* find_dtype(dlpack::DataType type) noexcept;
const Dtype* find_dtype(std::string_view name) noexcept;

/// torch's DLPack functions.
const dlpack::ExchangeApi& torch_api();

bool is_tensor(py::handle object) noexcept;
bool is_exactly_tensor(py::handle object) noexcept;

/// Throws if `tensor`, which DLPack has `described`, has elements outside its storage. torch lets a
/// storage be cut short under its tensors, and keeps the new shape after a `resize_` that it
/// refuses.
void check_storage(py::handle tensor, const dlpack::Tensor& described, const char* name);

/// The bytes of a contiguous tensor, or nothing if a size is negative or the total too large.
std::optional<std::size_t> bytes_in(std::span<const std::int64_t> shape,
                                    std::size_t itemsize) noexcept;

/// A contiguous tensor at `data`, whose storage holds `lease`. `bytes_in` must accept the shape.
py::object make_tensor(Lease lease, std::byte* data, std::span<const std::int64_t> shape,
                       const Dtype& dtype);

/// A new integer tensor for a call's result, in ordinary memory: a scalar without `count`.
/// It is on the device of `like`, unless that is null, which means the CPU.
struct ResultTensor {
  ResultTensor(const Dtype& dtype, std::optional<std::int64_t> count, py::handle like);

  py::object tensor;
  std::byte* data = nullptr;
};

}  // namespace symmem::bindings

#include "bindings/backend/table_calls.hpp"

#include "bindings/memory/heaps.hpp"

namespace symmem::bindings {
namespace {

// The table has its own list of reductions, since csrc/torch sees no header outside csrc/capi.
template <class E>
constexpr std::array kReductions{E::sum, E::avg, E::prod, E::min, E::max, E::band, E::bor, E::bxor};
constexpr auto kNumber = [](auto member) { return static_cast<int>(member); };
static_assert(std::ranges::equal(kReductions<capi::Reduction>, kReductions<collectives::Reduction>,
                                 {}, kNumber, kNumber));

engine::Description description_of(const capi::Tensor& tensor) noexcept {
  return {.data = static_cast<std::byte*>(tensor.data),
          .type = reinterpret_cast<const engine::ElementType*>(tensor.type),
          .shape = {tensor.shape.data, tensor.shape.size},
          .strides = {tensor.strides, tensor.strides ? tensor.shape.size : 0},
          .negated = tensor.negated,
          .conjugated = tensor.conjugated};
}

}  // namespace

engine::Tensor tensor_of(const capi::Tensor& tensor) {
  return {description_of(tensor), tensor.symmetric ? DeviceHeap::find(tensor.data) : Lease()};
}

engine::Batch batch_of(const capi::CollectiveArgs& call) {
  const auto listed = [](capi::Array<std::int64_t> splits) {
    return std::vector(splits.data, splits.data + splits.size);
  };
  engine::Operation shared{.kind = call.kind,
                           .reduction = static_cast<collectives::Reduction>(call.reduction),
                           .root = call.root,
                           .output_splits = listed(call.output_splits),
                           .input_splits = listed(call.input_splits)};
  engine::Batch batch;
  if (call.problem) {
    shared.problem.emplace(ErrorKind::invalid_argument, call.problem);
    batch.refuse(std::move(shared));
    return batch;
  }
  if (call.factor) std::memcpy(shared.factor.emplace().data(), call.factor, sizeof(*shared.factor));
  const std::span operations(call.operations.data, call.operations.size);
  batch.tensors.reserve(call.tensors.size);
  try {
    for (const capi::Tensor& tensor : std::span(call.tensors.data, call.tensors.size))
      batch.tensors.push_back(tensor_of(tensor));
  } catch (const Error& problem) {
    shared.problem = problem;
    batch.refuse(std::move(shared));
    return batch;
  }
  for (const capi::Counts counts : operations) batch.outputs += counts.outputs;
  for (const capi::Counts counts : operations) batch.add(shared, counts.outputs, counts.inputs);
  return batch;
}

}  // namespace symmem::bindings

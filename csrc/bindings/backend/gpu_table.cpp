// The C function table through which the c10d backend reaches the CUDA kernels.
#include "capi/gpu_table.hpp"

#include "bindings/backend/table_calls.hpp"
#include "bindings/gpu/gpu.hpp"
#include "engine/gpu/completion.hpp"

struct symmem::capi::Completion : engine::gpu::Completion {
  using engine::gpu::Completion::Completion;
};

namespace symmem::bindings {
namespace {

void launch_on_gpu(py::handle group, const capi::CollectiveArgs& call, int device,
                   std::uintptr_t side_stream, capi::Completion** made) {
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  engine::Batch batch = batch_of(call);
  if (device >= 0 && device != gpu->heap->dlpack_device.index) {
    batch.operations.front().problem.emplace(ErrorKind::invalid_argument,
                                             "the tensors are on cuda:", device,
                                             ", but symmem runs on ", gpu->heap->device());
  }
  PythonCaller caller{Seconds(call.timeout)};
  engine::gpu::StreamContext context = gpu->context(group.cast<const GroupOwner&>(), caller);
  context.early_checks = false;
  auto completion = made ? std::make_unique<capi::Completion>(gpu->session) : nullptr;
  nvshmem::Stream callers = context.stream;
  if (completion && side_stream != 0) {
    completion->record(context.stream);
    context.stream = to_stream(side_stream);
    completion->block(context.stream);
  }
  try {
    for (const engine::Operation& operation : batch.operations)
      engine::gpu::run(operation, context);
  } catch (const Error&) {
    // There will be no Work to keep the tensors of the operations that were queued.
    if (completion && batch.operations.size() > 1) {
      completion->record(context.stream);
      completion->block(callers);
    }
    throw;
  }
  if (!completion) return;
  completion->record(context.stream);
  *made = completion.release();
}

void take_empty_turn(py::handle group, std::uintptr_t side_stream, capi::Completion** made) {
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  PythonCaller caller(timeout_of(*gpu->heap));
  engine::gpu::StreamContext context = gpu->context(group.cast<const GroupOwner&>(), caller);
  auto completion = std::make_unique<capi::Completion>(gpu->session);
  completion->record(context.stream);
  context.stream = to_stream(side_stream);
  completion->block(context.stream);
  engine::gpu::take_empty_turn(context);
  if (!made) return;
  completion->record(context.stream);
  *made = completion.release();
}

constexpr capi::GpuTable kGpuTable{
    .version = capi::GpuTable::kVersion,
    .is_in_gpu_heap =
        [](const void* address) noexcept {
          const Lease lease = DeviceHeap::find(address);
          return lease && lease.heap().device_type() != "cpu";
        },
    .launch =
        [](void* group, const capi::CollectiveArgs* call, int device, std::uintptr_t side_stream,
           capi::Completion** made) noexcept {
          return caught([&] {
            launch_on_gpu(static_cast<PyObject*>(group), *call, device, side_stream, made);
          });
        },
    .take_empty_turn =
        [](void* group, std::uintptr_t side_stream, capi::Completion** made) noexcept {
          return caught([&] { take_empty_turn(static_cast<PyObject*>(group), side_stream, made); });
        },
    .block_current_stream =
        [](capi::Completion* completion) noexcept {
          return caught([&] {
            const Gil gil;
            if (const auto gpu = DeviceHeap::running_gpu())
              completion->block(gpu->current_stream());
          });
        },
    .synchronize =
        [](capi::Completion* completion, double timeout) noexcept {
          return caught([&] {
            PythonCaller caller{Seconds(timeout)};
            completion->await(caller);
          });
        },
    .query = [](capi::Completion* completion,
                bool* answer) noexcept { return caught([&] { *answer = completion->done(); }); },
    .drop = [](capi::Completion* completion) noexcept { delete completion; },
};

}  // namespace

void bind_gpu_table(py::module_& module) {
  module.attr("engine").attr("GPU_TABLE") = reinterpret_cast<std::uintptr_t>(&kGpuTable);
}

}  // namespace symmem::bindings

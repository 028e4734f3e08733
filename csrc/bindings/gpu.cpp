#include "bindings/gpu.hpp"

#include "bindings/caller.hpp"
#include "bindings/handles.hpp"
#include "bindings/operands.hpp"
#include "bindings/site.hpp"
#include "collectives/cuda/transfers.hpp"

namespace symmem::bindings {

std::shared_ptr<const Gpu> Gpu::running() {
  if (std::shared_ptr<const Gpu> gpu = DeviceHeap::running_gpu()) return gpu;
  throw Error(ErrorKind::usage, "symmem has been finalized on CUDA");
}

nvshmem::Stream Gpu::current_stream() const {
  return to_stream(backend.attr("stream")().cast<std::uintptr_t>());
}

bool Gpu::has(py::handle tensor) const { return backend.attr("has")(tensor).cast<bool>(); }

void Gpu::check_device(py::handle tensor, const engine::Tensor& read, const char* name) const {
  if (read.nbytes() == 0 || (read.lease() ? &read.lease().heap() == heap : has(tensor))) return;
  throw Error(ErrorKind::invalid_argument, name, " is on ",
              to_string(py::str(tensor.attr("device"))), ", but symmem runs on ", heap->device());
}

engine::gpu::Setting Gpu::setting(const GroupOwner& owner, Caller& caller) const {
  return {*session,    owner.group, current_stream(), site_or_unknown(), early_checks,
          check_world, caller};
}

namespace {

/// `start` is in bytes from the allocation's start. symmem/ops.py has checked the range.
void transfer(py::handle tensor, const Handle& handle, std::size_t peer, std::size_t start,
              bool sending) {
  const Lease lease = handle.lease();
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  const char* name = sending ? "src" : "dst";
  const PlainTensor local = read_plain_tensor(tensor, name);
  gpu->check_device(tensor, local.tensor, name);
  const collectives::cuda::Transfer what{
      sending,
      local.tensor.operand(),
      {lease.data() + start, local.tensor.nbytes(), &lease},
      handle.rendezvous(lease).group->world_rank(static_cast<int>(peer)),
      gpu->current_stream(),
      site_or_unknown()};
  PythonCaller caller(Seconds::zero());
  caller.will_block();
  collectives::cuda::queue_transfer(*gpu->session, what);
}

/// Collective the first time. Whether symmem's own kernel serves the group.
bool is_mapped(const GroupOwner& owner, double timeout) {
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  PythonCaller caller{Seconds(timeout)};
  return engine::gpu::connect(gpu->setting(owner, caller)).mapped;
}

}  // namespace

void bind_gpu(py::module_& module) {
  py::module_(module.attr("nvshmem")).def("transfer", transfer).def("is_mapped", is_mapped);
}

}  // namespace symmem::bindings

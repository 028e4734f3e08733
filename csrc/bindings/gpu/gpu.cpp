#include "bindings/gpu/gpu.hpp"

#include <pybind11/stl.h>

#include "bindings/python/caller.hpp"
#include "bindings/python/site.hpp"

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

/// Comes before each launch of a user's kernel that links NVSHMEM, on the current stream.
/// `arguments` has the addresses of its tensors.
void before_kernel(std::uintptr_t module, const std::vector<std::uintptr_t>& arguments) {
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  nvshmem::Session& session = *gpu->session;
  nvshmem::Stream stream = gpu->current_stream();
  const char* site = site_or_unknown();
  PythonCaller caller(timeout_of(*gpu->heap));
  caller.will_block();
  session.check_usable();
  session.modules().initialize(reinterpret_cast<nvshmem::Module>(nvshmem::pointer_to(module)),
                               stream, caller);
  const std::optional<nvshmem::Capture> capture = session.device().capture_on(stream);
  session.note_collective(capture);  // Nobody knows whether it has any.
  for (std::size_t index = 0; capture && index < arguments.size(); ++index) {
    const Place place = DeviceHeap::find_place(nvshmem::pointer_to(arguments[index]), nullptr);
    session.pin(capture, std::array{&place.lease}, site);
  }
}

/// Collective the first time. Whether symmem's own kernel serves the group.
bool is_mapped(const GroupOwner& owner, double timeout) {
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  PythonCaller caller{Seconds(timeout)};
  return engine::gpu::connect(gpu->setting(owner, caller)).mapped;
}

}  // namespace

void bind_gpu(py::module_& module) {
  py::module_ nvshmem = module.attr("nvshmem");
  nvshmem.def("before_kernel", before_kernel).def("is_mapped", is_mapped);
  bind_simulated_ranks(nvshmem);
}

}  // namespace symmem::bindings

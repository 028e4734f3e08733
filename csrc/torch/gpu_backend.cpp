// The backend behind "cuda:symmem": the Python module that holds it. It is a library of its own, so
// that a job on CPUs need not compile it.
#include <c10/util/intrusive_ptr.h>
#include <pybind11/pybind11.h>

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

#include "torch/gpu_backend/backend.hpp"

namespace symmem::backend {

PYBIND11_MODULE(symmem_gpu_backend, module) {
  py::class_<GpuBackend, c10d::Backend, c10::intrusive_ptr<GpuBackend>>(module, "Backend")
      .def_property_readonly("membership", &GpuBackend::membership)
      .def_property_readonly("options", &GpuBackend::getBackendOptions)
      // torch takes any CUDA backend that can split for NCCL, whose non-members must do this.
      .def("perform_nocolor_split",
           [](const GpuBackend& /*self*/, const py::object& /*device*/) {});

  // False if a table is not the one that this was compiled for.
  module.def("attach", [](std::uintptr_t engine, std::uintptr_t gpu) {
    table = reinterpret_cast<const capi::EngineTable*>(engine);
    gpu_table = reinterpret_cast<const capi::GpuTable*>(gpu);
    return table->version == capi::EngineTable::kVersion &&
           gpu_table->version == capi::GpuTable::kVersion;
  });
  module.def("create", [](const py::object& gpu_group) {
    return c10::make_intrusive<GpuBackend>(gpu_group);
  });
}

}  // namespace symmem::backend

// The parts of symmem._C. This folder is the only code that knows Python.
#pragma once

#include <pybind11/pybind11.h>

namespace symmem::bindings {

namespace py = pybind11;

void bind_errors(py::module_& module);
void bind_thread_state(py::module_& module);
void bind_groups(py::module_& module);
void bind_heaps(py::module_& module);
void bind_host(py::module_& module);
void bind_loans(py::module_& module);
void bind_tensors(py::module_& module);
void bind_eager(py::module_& module);
void bind_empty(py::module_& module);
void bind_handles(py::module_& module);
void bind_one_sided(py::module_& module);
void bind_nvshmem(py::module_& module);
void bind_gpu(py::module_& module);
void bind_collectives(py::module_& module);
void bind_engine(py::module_& module);
void bind_connections(py::module_& module);
void bind_engine_table(py::module_& module);
void bind_gpu_table(py::module_& module);
void bind_diagnostics(py::module_& module);
void bind_races(py::module_& module);
void bind_bridge(py::module_& module);

}  // namespace symmem::bindings

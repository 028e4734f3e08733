// The NVSHMEM back end.
#include "bindings/bindings.hpp"

namespace symmem::bindings {

void bind_nvshmem(py::module_& module) { module.def_submodule("nvshmem"); }

}  // namespace symmem::bindings

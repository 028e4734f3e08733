// The C function table through which the bridge reaches the heaps.
#include "bindings/bindings.hpp"

namespace symmem::bindings {

void bind_bridge(py::module_& module) { module.def_submodule("bridge"); }

}  // namespace symmem::bindings

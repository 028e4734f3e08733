// Phases, traces and stacks.
#include "bindings/bindings.hpp"

namespace symmem::bindings {

void bind_diagnostics(py::module_& module) { module.def_submodule("diagnostics"); }

}  // namespace symmem::bindings

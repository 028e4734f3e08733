// The CPU collectives.
#include "bindings/bindings.hpp"

namespace symmem::bindings {

void bind_collectives(py::module_& module) { module.def_submodule("collectives"); }

}  // namespace symmem::bindings

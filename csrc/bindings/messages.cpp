// Point-to-point messages for the process-group backend.
#include "bindings/bindings.hpp"

namespace symmem::bindings {

void bind_messages(py::module_& module) { module.def_submodule("messages"); }

}  // namespace symmem::bindings

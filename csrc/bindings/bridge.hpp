// The parts of symmem._C.bridge.
#pragma once

#include "bindings/bindings.hpp"

namespace symmem::bindings {

void bind_bridge_words(py::module_& module);

}  // namespace symmem::bindings

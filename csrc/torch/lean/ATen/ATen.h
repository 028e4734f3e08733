// Stands in for torch's header of this name, which SymmetricMemory.hpp includes only to get Tensor.
// Leaving out the declarations of some 3,000 operators nearly halves the time to compile.
#pragma once

#include <ATen/core/Tensor.h>

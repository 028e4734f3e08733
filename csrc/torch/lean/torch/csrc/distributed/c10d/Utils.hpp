// Stands in for torch's header of this name, whose helpers need the operators that ATen.h here
// leaves out. Backend.hpp includes it, and uses none of them.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

// Python's arguments, as the engine takes them. All of it needs the GIL.
#pragma once

#include "bindings/memory/heaps.hpp"
#include "bindings/python/errors.hpp"
#include "bindings/python/tensors.hpp"
#include "engine/reduction.hpp"

namespace symmem::bindings {

/// Reads a CPU tensor of any layout. Errors call it `name`.
engine::Tensor read_cpu_tensor(py::handle tensor, const char* name);

/// An operand of symmem.ops: it is contiguous, and may be on any device.
struct PlainTensor {
  engine::Tensor tensor;
  MoverRef mover;  ///< The mover of its heap, or of its device if it is not symmetric.
};
PlainTensor read_plain_tensor(py::handle tensor, const char* name);

/// Reads a reduction's name. Without `bitwise`, it accepts only those that symmem.ops has.
collectives::Reduction read_reduction(py::handle op, bool bitwise);

/// Runs `read`, and returns what it found wrong, for the engine to raise on all ranks.
template <class Read>
std::optional<Error> problem_in(const Read& read) {
  try {
    read();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const py::error_already_set& raised) {
    if (!raised.matches(PyExc_Exception)) throw;
    return Error(ErrorKind::invalid_argument, to_string(py::str(raised.value())));
  }
}

}  // namespace symmem::bindings

// The bridge's pointer to symmem._C's function table, and its way of raising that table's errors.
#pragma once

#include <pybind11/pybind11.h>

#include "capi/table.hpp"

namespace symmem::bridge {

namespace py = pybind11;  // torch's own copy, so that torch knows what `check` throws.

inline const capi::Table* table = nullptr;

/// Raises a failure through torch as the Python exception that it is.
inline void check(capi::OwnedException failure) {
  if (!failure) return;
  const py::gil_scoped_acquire gil;
  const auto exception = py::reinterpret_steal<py::object>(static_cast<PyObject*>(failure));
  PyErr_SetObject(py::type::handle_of(exception).ptr(), exception.ptr());
  throw py::error_already_set();
}

}  // namespace symmem::bridge

// What an eager call owes torch, at the cost of a few C calls. All of it needs the GIL.
#pragma once

#include <span>

#include "bindings/bindings.hpp"
#include "core/group.hpp"

namespace symmem::bindings {

using Objects = std::span<PyObject* const>;

/// Whether a call on these concerns no tracer, no race check, not the profiler, and not autograd.
bool is_plain(Objects operands);

/// Tells autograd that a tensor has been overwritten.
void bump_version(py::handle tensor);

/// The Group for a `group` argument. Collective at its first use.
py::object resolve_group(py::handle group);

/// The same, but it never communicates: null if the group has not been used yet. The result is only
/// for comparing.
const Group* group_if_known(py::handle group);

/// Defines a function with positional arguments only, in CPython's own convention. That saves as
/// much as the checks above cost. It returns a bool or an object.
template <auto kFunction>
void define_fast(const py::module_& module, const char* name) {
  static constexpr auto kEntry =
      +[](PyObject* /*self*/, PyObject* const* given, Py_ssize_t count) -> PyObject* {
    try {
      auto result = kFunction(Objects{given, static_cast<std::size_t>(count)});
      if constexpr (std::is_same_v<decltype(result), bool>) {
        return PyBool_FromLong(result ? 1 : 0);
      } else {
        return result.release().ptr();
      }
    } catch (const std::exception&) {
      py::detail::try_translate_exceptions();
      return nullptr;
    }
  };
  static PyMethodDef definition{name,
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kEntry)),
                                METH_FASTCALL, nullptr};
  module.attr(name) = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
}

}  // namespace symmem::bindings

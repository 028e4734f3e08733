// What an eager call owes torch, at the cost of a few C calls. All of it needs the GIL.
#pragma once

#include <span>

#include "bindings/bindings.hpp"
#include "core/group.hpp"

namespace symmem::bindings {

using Objects = std::span<PyObject* const>;

/// Whether a call on these concerns none of torch's watchers: a tracer, the profiler or autograd.
bool is_plain(Objects operands);

/// Tells autograd that a tensor has been overwritten.
void bump_version(py::handle tensor);

/// The Group for a `group` argument. Collective at its first use.
py::object resolve_group(py::handle group);

/// The same, but it never communicates: null if the group has not been used yet. The result is only
/// for comparing.
const Group* group_if_known(py::handle group);

/// Runs the body of a function that CPython calls directly, and sets Python's error if it throws.
template <class Body>
PyObject* translating_errors(const Body& body) {
  try {
    return body();
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

/// The C++ object in an instance of exactly the class that is bound to `T`, or null. Reading the
/// instance directly saves pybind11's search for the class, which is a tenth of a small put.
template <class T>
const T* instance_of(py::handle object) {
  static const py::detail::type_info* const type = py::detail::get_type_info(typeid(T));
  if (Py_TYPE(object.ptr()) != type->type) return nullptr;
  auto* const instance = reinterpret_cast<py::detail::instance*>(object.ptr());
  return instance->get_value_and_holder(type).value_ptr<T>();
}

using FastFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);

/// Says from a call's arguments whether it is plain. Null is for `is_plain` of no operands.
using PlainTest = bool (*)(Objects);

/// A function with positional arguments only, in CPython's own convention. That saves as much as
/// the checks above cost. `function` is given a capsule of `state`.
py::object make_fast(const char* name, FastFunction function, const void* state);

/// Defines such a function, which returns a bool or an object. It carries its test of plainness
/// for `_C.unless_watched`.
template <auto kFunction, PlainTest kIsPlain = nullptr>
void define_fast(const py::module_& module, const char* name) {
  static constexpr PlainTest kTest = kIsPlain;
  const auto entry = [](PyObject* /*self*/, PyObject* const* given, Py_ssize_t count) {
    return translating_errors([&] {
      auto result = kFunction(Objects{given, static_cast<std::size_t>(count)});
      if constexpr (std::is_same_v<decltype(result), bool>) {
        return PyBool_FromLong(result ? 1 : 0);
      } else {
        return result.release().ptr();
      }
    });
  };
  module.attr(name) = make_fast(name, entry, &kTest);
}

}  // namespace symmem::bindings

// What a plain call needs in order to stay in native code. All of it needs the GIL.
#pragma once

#include <span>

#include "bindings/bindings.hpp"
#include "core/group.hpp"

namespace symmem::bindings {

using Objects = std::span<PyObject* const>;

/// Whether no tracer, profiler or autograd needs to see a call on these operands.
bool is_plain(Objects operands);

/// Tells autograd that a tensor has been overwritten.
void bump_version(py::handle tensor);

/// Returns the Group for a `group` argument. A group's first use is collective.
py::object resolve_group(py::handle group);

/// Returns that Group's address, for comparing only, or null if it is unused. It never
/// communicates.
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

/// Says from a call's arguments whether it is plain. A null test checks no operands.
using PlainTest = bool (*)(Objects);

/// Makes a function in CPython's own convention, with positional arguments only. Avoiding pybind11
/// saves as much as `is_plain` costs. `function` is given a capsule of `state`.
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
  module.attr(name) = make_fast(name, entry, static_cast<const void*>(&kTest));
}

}  // namespace symmem::bindings

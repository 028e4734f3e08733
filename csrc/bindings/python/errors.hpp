// Errors and arguments, between C++ and Python. All of it needs the GIL.
#pragma once

#include <optional>
#include <span>

#include "bindings/bindings.hpp"
#include "core/error.hpp"

namespace symmem::bindings {

/// The Error that a Python exception stands for, if it is one of ours or a TypeError.
std::optional<Error> to_error(py::handle exception);

/// This does the same, but any other exception becomes a `usage` error.
Error as_error(py::handle exception);

/// The class of a kind's Python exception. This one needs no GIL.
py::handle exception_type(ErrorKind kind);

/// Takes over the new reference that a function of CPython has returned, or throws its error.
template <class T = py::object>
T steal(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<T>(result);
}

/// Sets the Python exception that an Error stands for.
void set_python_error(const Error& error);

/// These convert text without failing, though it may hold a file name that is not UTF-8.
py::str to_str(std::string_view text);
py::object text_or_none(const char* text);
std::string to_string(py::handle text);

/// Python sees an address as an integer.
inline void* pointer_to(std::uintptr_t address) { return reinterpret_cast<void*>(address); }
inline std::uintptr_t number_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

/// Converts an integer argument, which errors call `name`.
std::int64_t to_integer(py::handle value, const char* name);

/// Converts an integer argument that must be a rank of a group.
std::size_t to_rank(py::handle value, const char* name, std::size_t ranks);

/// The index of a string argument among `choices`, whatever its case and outer spaces. `expected`
/// lists them for errors. Each choice is a whole literal.
std::size_t to_choice(py::handle value, const char* name, std::span<const std::string_view> choices,
                      const char* expected);

}  // namespace symmem::bindings

#include "bindings/python/errors.hpp"

#include <array>

namespace symmem::bindings {
namespace {

/// The exceptions' classes, by ErrorKind. The references are never dropped.
std::array<py::handle, static_cast<std::size_t>(ErrorKind::backend_unavailable) + 1> error_types;

/// `errors` is the module that defines the exceptions.
void load_error_types(const py::module_& errors) {
  const auto map = [&](ErrorKind kind, const char* name) {
    error_types.at(static_cast<std::size_t>(kind)) = py::object(errors.attr(name)).release();
  };
  map(ErrorKind::usage, "SymmemError");
  map(ErrorKind::invalid_argument, "InvalidArgumentError");
  map(ErrorKind::asymmetry, "AsymmetryError");
  map(ErrorKind::out_of_memory, "OutOfMemoryError");
  map(ErrorKind::stale_handle, "StaleHandleError");
  map(ErrorKind::in_use, "InUseError");
  map(ErrorKind::peer_timeout, "PeerTimeoutError");
  map(ErrorKind::peer_lost, "PeerLostError");
  map(ErrorKind::backend_unavailable, "BackendUnavailableError");
  error_types[static_cast<std::size_t>(ErrorKind::wrong_type)] = PyExc_TypeError;
}

}  // namespace

std::optional<Error> to_error(py::handle exception) {
  // The search goes backwards, so that the base class comes last.
  for (std::size_t kind = error_types.size(); kind-- != 0;) {
    if (py::isinstance(exception, error_types.at(kind))) {
      return Error(static_cast<ErrorKind>(kind), to_string(py::str(exception)));
    }
  }
  return std::nullopt;
}

Error as_error(py::handle exception) {
  return to_error(exception).value_or(Error(ErrorKind::usage, to_string(py::repr(exception))));
}

py::handle exception_type(ErrorKind kind) { return error_types.at(static_cast<std::size_t>(kind)); }

void set_python_error(const Error& error) {
  py::set_error(exception_type(error.kind()), to_str(error.what()));
}

py::str to_str(std::string_view text) {
  return steal<py::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

py::object text_or_none(const char* text) { return text ? py::object(to_str(text)) : py::none(); }

std::string to_string(py::handle text) {
  return steal<py::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
}

std::int64_t to_integer(py::handle value, const char* name) {
  int overflow = 0;
  const bool indexable = PyIndex_Check(value.ptr()) != 0 && !PyBool_Check(value.ptr());
  const long long number = indexable ? PyLong_AsLongLongAndOverflow(value.ptr(), &overflow) : -1;
  if (number == -1 && (!indexable || PyErr_Occurred())) {
    PyErr_Clear();
    throw Error(ErrorKind::wrong_type, name, " must be an integer, not ",
                Py_TYPE(value.ptr())->tp_name);
  }
  if (overflow != 0) throw Error(ErrorKind::invalid_argument, name, " does not fit in 64 bits");
  return number;
}

std::size_t to_rank(py::handle value, const char* name, std::size_t ranks) {
  const std::int64_t number = to_integer(value, name);
  if (number >= 0 && static_cast<std::size_t>(number) < ranks)
    return static_cast<std::size_t>(number);
  throw Error(ErrorKind::invalid_argument, name, " is ", number, ", but the group has ranks 0 to ",
              ranks - 1);
}

std::size_t to_choice(py::handle value, const char* name, std::span<const std::string_view> choices,
                      const char* expected) {
  if (!PyUnicode_Check(value.ptr())) {
    throw Error(ErrorKind::wrong_type, name, " must be a string such as \"", choices.front(),
                "\", not ", Py_TYPE(value.ptr())->tp_name);
  }
  for (const bool as_typed : {true, false}) {
    const py::object text = as_typed ? py::reinterpret_borrow<py::object>(value)
                                     : value.attr("strip")().attr("lower")();
    for (std::size_t index = 0; index < choices.size(); ++index) {
      // NOLINTNEXTLINE(*-stringview-data-usage)
      if (PyUnicode_CompareWithASCIIString(text.ptr(), choices[index].data()) == 0) return index;
    }
  }
  throw Error(ErrorKind::invalid_argument, name, " is ", to_string(py::repr(value)), "; expected ",
              expected);
}

void bind_errors(py::module_& module) {
  module.def("load_error_types", load_error_types);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      set_python_error(error);
    }
  });
}

}  // namespace symmem::bindings

// The backend's pointers to symmem._C's function tables, with wrappers for what they hand out.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <memory>

#include "capi/engine_table.hpp"
#include "capi/gpu_table.hpp"

namespace symmem::backend {

namespace py = pybind11;  // torch's own copy, so that torch knows our classes and exceptions.

inline const capi::EngineTable* table = nullptr;
inline const capi::GpuTable* gpu_table = nullptr;

using Seconds = std::chrono::duration<double>;
inline double seconds_in(Seconds time) noexcept { return time.count(); }

/// This error passes through torch's C++, and reaches Python as the exception that symmem chose. A
/// Future can throw it any number of times.
class EngineError final : public py::builtin_exception {
 public:
  explicit EngineError(capi::Exception* exception)
      : builtin_exception(table->message(exception)),
        exception_(exception, table->drop_exception) {}

  void set_error() const override { table->raise(exception_.get()); }

 private:
  std::shared_ptr<capi::Exception> exception_;
};

inline void check(capi::Exception* exception) {
  if (exception) throw EngineError(exception);
}

/// A reference to a Python object, which any thread may drop, with or without the GIL.
class PythonObject {
 public:
  explicit PythonObject(const py::object& object)
      : object_(object.inc_ref().ptr(), table->decref) {}

  [[nodiscard]] py::handle get() const noexcept { return object_.get(); }

  /// Takes the GIL, and calls a method.
  template <class Returned = void, class... Given>
  Returned call(const char* method, const Given&... given) const {
    const py::gil_scoped_acquire gil;
    return get().attr(method)(given...).template cast<Returned>();
  }

 private:
  std::unique_ptr<PyObject, void (*)(void*) noexcept> object_;
};

/// A callback that destroys `owned`.
template <class T>
capi::Callback deleter_of(std::unique_ptr<T> owned) noexcept {
  return {[](void* pointer) noexcept { delete static_cast<T*>(pointer); }, owned.release()};
}

}  // namespace symmem::backend

// The backend's end of the EngineTable.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "capi/engine_table.hpp"

namespace symmem::backend {

namespace py = pybind11;  // torch's own copy, so that torch knows our classes and exceptions.

inline const capi::EngineTable* table = nullptr;

/// Passes through torch's C++, and reaches Python as the exception that symmem chose. A Future can
/// throw it any number of times.
class Failure final : public py::builtin_exception {
 public:
  explicit Failure(capi::Thrown* thrown)
      : builtin_exception(table->message(thrown)), thrown_(thrown, table->forget) {}

  void set_error() const override { table->raise(thrown_.get()); }

 private:
  std::shared_ptr<capi::Thrown> thrown_;
};

inline void check(capi::Thrown* thrown) {
  if (thrown) throw Failure(thrown);
}

/// A callback that destroys `owned`.
template <class T>
capi::Callback deleter_of(std::unique_ptr<T> owned) noexcept {
  return {[](void* pointer) noexcept { delete static_cast<T*>(pointer); }, owned.release()};
}

}  // namespace symmem::backend

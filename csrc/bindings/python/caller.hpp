// A Python thread as a Caller.
#pragma once

#include "bindings/python/errors.hpp"
#include "core/caller.hpp"

namespace symmem::bindings {

/// Unlike PyGILState_Check, this is also right once a subinterpreter has been made.
bool has_gil() noexcept;

/// Holds the GIL for its lifetime, whether or not the thread had it. A daemon thread that asks
/// while the interpreter is exiting sleeps for good, instead of unwinding through our destructors.
class Gil {
 public:
  Gil() noexcept;
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

/// Runs `step` under the GIL. What it raises becomes an Error, unless it is an interruption.
template <class Step>
void in_python(const Step& step) {
  const Gil gil;
  try {
    step();
  } catch (const py::error_already_set& raised) {
    if (!raised.matches(PyExc_Exception)) throw;
    throw as_error(raised.value());
  }
}

/// Drops a reference on any thread. It is safe even after the interpreter has gone.
void drop_reference(PyObject* object) noexcept;

/// A reference to a Python object, which any thread may copy and drop.
class SharedObject {
 public:
  explicit SharedObject(py::object object);

  /// Needs the GIL.
  [[nodiscard]] py::handle get() const noexcept { return object_.get(); }

 private:
  std::shared_ptr<PyObject> object_;
};

/// "file:line" of the user's call on this thread, or "". It lives as long as the process.
const char* site_of_this_thread();

/// A thread that has the GIL keeps it through a call that turns out to be quick. Otherwise it gives
/// the GIL up until the caller is destroyed. So once a PythonCaller has been passed on, no Python
/// object may be touched while it lives.
class PythonCaller final : public Caller {
 public:
  using Caller::Caller;
  PythonCaller(const PythonCaller&) = delete;
  PythonCaller& operator=(const PythonCaller&) = delete;
  ~PythonCaller() override;

  void will_block() noexcept override;
  void check_interrupt() override;
  [[nodiscard]] std::string site() override;

 private:
  PyThreadState* released_ = nullptr;
};

}  // namespace symmem::bindings

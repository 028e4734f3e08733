#include "bindings/python/caller.hpp"

#include <unistd.h>

#include "bindings/python/errors.hpp"
#include "bindings/python/site.hpp"

namespace symmem::bindings {
namespace {

/// Before Python 3.14, taking the GIL during finalization calls pthread_exit, whose unwinding
/// would reach a noexcept function and abort the process.
template <class Take>
void take_gil_or_sleep(const Take& take) noexcept {
  try {
    take();
  } catch (...) {
    for (;;) ::pause();
  }
}

}  // namespace

bool has_gil() noexcept {
  const PyThreadState* running = py::detail::get_thread_state_unchecked();
  return running && running == PyGILState_GetThisThreadState();
}

Gil::Gil() noexcept {
  take_gil_or_sleep([this] { state_ = PyGILState_Ensure(); });
}

PythonCaller::~PythonCaller() {
  if (released_) take_gil_or_sleep([this] { PyEval_RestoreThread(released_); });
}

void PythonCaller::will_block() noexcept {
  if (!released_ && has_gil()) released_ = PyEval_SaveThread();
}

void PythonCaller::check_interrupt() {
  if (!PyGILState_GetThisThreadState()) return;
  const Gil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

std::string PythonCaller::site() { return site_of_this_thread(); }

const char* site_of_this_thread() {
  if (!PyGILState_GetThisThreadState()) return "";  // It has never run Python.
  const Gil gil;
  const char* found = find_site();
  return found ? found : "";
}

void drop_reference(PyObject* object) noexcept {
  if (!has_gil() && !Py_IsInitialized()) return;
  const Gil gil;
  Py_DECREF(object);
}

SharedObject::SharedObject(py::object object) : object_(object.release().ptr(), drop_reference) {}

}  // namespace symmem::bindings

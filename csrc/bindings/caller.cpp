#include "bindings/caller.hpp"

#include <unistd.h>

#include "bindings/errors.hpp"
#include "bindings/site.hpp"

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

thread_local const char* queued_site = nullptr;

}  // namespace

Gil::Gil() noexcept {
  take_gil_or_sleep([this] { state_ = PyGILState_Ensure(); });
}

PythonCaller::~PythonCaller() {
  if (released_) take_gil_or_sleep([this] { PyEval_RestoreThread(released_); });
}

void PythonCaller::will_block() noexcept {
  if (!released_) released_ = PyEval_SaveThread();
}

void PythonCaller::check_interrupt() {
  const Gil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

py::object PythonCaller::set_queued_site(py::handle site) {
  const char* previous =
      std::exchange(queued_site, site.is_none() ? nullptr : intern(to_string(site)));
  return previous ? py::object(to_str(previous)) : py::none();
}

std::string PythonCaller::site() {
  if (queued_site) return queued_site;
  const Gil gil;
  const char* found = find_site();
  return found ? found : "";
}

}  // namespace symmem::bindings

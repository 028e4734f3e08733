// A Python thread as a Caller.
#pragma once

#include "bindings/bindings.hpp"
#include "core/caller.hpp"

namespace symmem::bindings {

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

/// Keeps the GIL through a call that turns out to be quick, and otherwise gives it up until it is
/// destroyed. So no Python object may be touched between passing it on and its end.
class PythonCaller final : public Caller {
 public:
  using Caller::Caller;
  PythonCaller(const PythonCaller&) = delete;
  PythonCaller& operator=(const PythonCaller&) = delete;
  ~PythonCaller() override;

  void will_block() noexcept override;
  void check_interrupt() override;
  [[nodiscard]] std::string site() override;

  /// While this thread runs a call that was queued earlier, its stack does not show who made the
  /// call. Errors then name `site`, a str, until this is called again with None. Returns the
  /// previous one.
  static py::object set_queued_site(py::handle site);

 private:
  PyThreadState* released_ = nullptr;
};

}  // namespace symmem::bindings

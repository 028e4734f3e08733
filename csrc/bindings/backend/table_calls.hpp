// What the tables of csrc/capi have in common: their calls' arguments and errors.
#pragma once

#include "bindings/python/caller.hpp"
#include "capi/engine_table.hpp"
#include "engine/communicator.hpp"

namespace symmem::capi {

struct Exception {
  Error error;
  /// The Python exception, such as KeyboardInterrupt, if `error` only describes one.
  std::optional<bindings::SharedObject> interruption{};
};

}  // namespace symmem::capi

namespace symmem::bindings {

// NOLINTBEGIN(bugprone-unhandled-exception-at-new): only if a few bytes cannot be allocated.
template <class Step>
capi::Exception* caught(const Step& step) noexcept {
  try {
    step();
    return nullptr;
  } catch (const Error& error) {
    return new capi::Exception{error};
  } catch (const py::error_already_set& raised) {
    const Gil gil;
    if (raised.trace()) PyException_SetTraceback(raised.value().ptr(), raised.trace().ptr());
    return new capi::Exception{as_error(raised.value()), SharedObject(raised.value())};
  } catch (const std::bad_alloc&) {
    return new capi::Exception{Error(ErrorKind::out_of_memory, "out of memory")};
  } catch (const std::exception& other) {
    return new capi::Exception{Error(ErrorKind::usage, other.what())};
  }
}
// NOLINTEND(bugprone-unhandled-exception-at-new)

engine::Tensor tensor_of(const capi::Tensor& tensor);
engine::Batch batch_of(const capi::CollectiveArgs& call);

}  // namespace symmem::bindings

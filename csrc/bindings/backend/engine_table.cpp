// The C function table through which the c10d backend reaches the engine.
#include "capi/engine_table.hpp"

#include "bindings/backend/table_calls.hpp"
#include "bindings/memory/heaps.hpp"
#include "bindings/python/tensors.hpp"
#include "engine/communicator.hpp"

namespace symmem::capi {

struct Request {
  std::shared_ptr<engine::Work> work;
};

}  // namespace symmem::capi

namespace symmem::bindings {
namespace {
namespace entries {

using capi::Exception;
using capi::Request;

// NOLINTBEGIN(bugprone-unhandled-exception-at-new): only if a few bytes cannot be allocated.
engine::Communicator& native(capi::Communicator* group) noexcept {
  return *reinterpret_cast<engine::Communicator*>(group);
}

Seconds timeout_for(capi::Communicator* group, const capi::CollectiveArgs& call) noexcept {
  return call.timeout > 0 ? Seconds(call.timeout) : native(group).timeout();
}

Exception* run(capi::Communicator* group, const capi::CollectiveArgs* call) noexcept {
  return caught([&] {
    PythonCaller caller(timeout_for(group, *call));
    native(group).run(batch_of(*call), caller);
  });
}

Exception* submit(capi::Communicator* group, const capi::CollectiveArgs* call,
                  capi::Callback release, Request** started) noexcept {
  return caught([&] {
    engine::Submission submission{
        {release.argument, release.function}, site_of_this_thread(), timeout_for(group, *call)};
    PythonCaller caller(submission.timeout);
    *started = new Request{native(group).submit(batch_of(*call), std::move(submission), caller)};
  });
}

Exception* post(capi::Communicator* group, const capi::Tensor* tensor, bool sending,
                const int* peer, std::int64_t tag, capi::Callback release,
                Request** started) noexcept {
  return caught([&] {
    // Only the pin on a symmetric output needs the site, and finding the site takes the GIL.
    const char* site = tensor->symmetric && !sending ? site_of_this_thread() : "";
    engine::Submission submission{
        {release.argument, release.function}, site, native(group).timeout()};
    engine::Tensor read = tensor_of(*tensor);
    *started = new Request{native(group).post(std::move(read), sending,
                                              peer ? std::optional(*peer) : std::nullopt, tag,
                                              std::move(submission))};
  });
}

Exception* wait(Request* request, double timeout) noexcept {
  return caught([&] {
    PythonCaller caller{Seconds(timeout)};
    request->work->wait(caller, timeout > 0);
  });
}

void raise(const Exception* exception) noexcept {
  if (!exception->interruption) return set_python_error(exception->error);
  const py::handle original = exception->interruption->get();
  PyErr_SetObject(py::type::handle_of(original).ptr(), original.ptr());
}

constexpr capi::EngineTable kEngineTable{
    .version = capi::EngineTable::kVersion,
    .element_type =
        [](const char* name) noexcept {
          return reinterpret_cast<const capi::ElementType*>(
              static_cast<const engine::ElementType*>(find_dtype(std::string_view(name))));
        },
    .is_symmetric =
        [](const void* address) noexcept {
          return static_cast<bool>(DeviceHeap::find_on_cpu(address));
        },
    .communicator_of =
        [](void* object) noexcept {
          return reinterpret_cast<capi::Communicator*>(
              py::handle(static_cast<PyObject*>(object)).cast<engine::Communicator*>());
        },
    .request_of =
        [](void* object) noexcept {
          return new Request{
              py::handle(static_cast<PyObject*>(object)).cast<std::shared_ptr<engine::Work>>()};
        },
    .run = run,
    .submit = submit,
    .send_at_once =
        [](capi::Communicator* group, const capi::Tensor* tensor, int peer,
           std::int64_t tag) noexcept {
          // If something is wrong with the tensor, `post` comes next and raises it.
          try {
            return native(group).send_at_once(tensor_of(*tensor), peer, tag);
          } catch (const Error&) {
            return false;
          }
        },
    .post = post,
    .ended = [](Request* request) noexcept { return request->work->ended(); },
    .error =
        [](Request* request) noexcept {
          const std::optional<Error> error = request->work->error();
          return error ? new Exception{*error} : nullptr;
        },
    .source = [](Request* request) noexcept { return request->work->source(); },
    .wait = wait,
    .finish_if_quick =
        [](Request* request) noexcept {
          return caught([&] {
            PythonCaller caller{Seconds()};
            request->work->finish_if_quick(caller);
          });
        },
    .on_end =
        [](Request* request, capi::Callback callback) noexcept {
          return request->work->on_end([callback] { callback.function(callback.argument); });
        },
    .copy_pinned =
        [](Request* request, void* to, const void* from, std::size_t nbytes) noexcept {
          return request->work->copy_pinned({static_cast<std::byte*>(to), nbytes},
                                            static_cast<const std::byte*>(from));
        },
    .release = [](Request* request) noexcept { request->work->release(); },
    .share = [](Request* request) noexcept { return new Request(*request); },
    .drop = [](Request* request) noexcept { delete request; },
    .invalid_argument =
        [](const char* message) noexcept {
          return new Exception{Error(ErrorKind::invalid_argument, message)};
        },
    .usage_error =
        [](const char* message) noexcept {
          return new Exception{Error(ErrorKind::usage, message)};
        },
    .timeout_error =
        [](const char* message) noexcept {
          return new Exception{Error(ErrorKind::peer_timeout, message)};
        },
    .check_interrupt =
        []() noexcept { return caught([] { PythonCaller(Seconds()).check_interrupt(); }); },
    .message = [](const Exception* exception) noexcept { return exception->error.what(); },
    .raise = raise,
    .drop_exception = [](Exception* exception) noexcept { delete exception; },
    .has_gil = has_gil,
    .decref = [](void* object) noexcept { drop_reference(static_cast<PyObject*>(object)); },
};
// NOLINTEND(bugprone-unhandled-exception-at-new)

}  // namespace entries
}  // namespace

void bind_engine_table(py::module_& module) {
  module.attr("engine").attr("TABLE") = reinterpret_cast<std::uintptr_t>(&entries::kEngineTable);
}

}  // namespace symmem::bindings

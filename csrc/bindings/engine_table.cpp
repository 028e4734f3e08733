// The C function table through which the c10d backend reaches the engine.
#include "capi/engine_table.hpp"

#include "bindings/caller.hpp"
#include "bindings/heaps.hpp"
#include "bindings/tensors.hpp"
#include "engine/communicator.hpp"

namespace symmem::capi {

struct Request {
  std::shared_ptr<engine::Work> work;
};

struct Thrown {
  Error error;
  /// The Python exception, such as KeyboardInterrupt, if `error` only describes one.
  std::optional<bindings::SharedObject> interruption{};
};

}  // namespace symmem::capi

namespace symmem::bindings {
namespace {
namespace entries {

using capi::Request;
using capi::Thrown;

// The table has enumerations of its own, since csrc/torch sees no other header.
template <class E>
constexpr std::array kKinds{E::barrier,         E::all_reduce,          E::reduce,
                            E::broadcast,       E::all_gather,          E::all_gather_list,
                            E::reduce_scatter,  E::reduce_scatter_list, E::all_to_all,
                            E::all_to_all_rows, E::all_to_all_list,     E::gather,
                            E::gather_list,     E::scatter_list};
template <class E>
constexpr std::array kReductions{E::sum, E::avg, E::prod, E::min, E::max, E::band, E::bor, E::bxor};
constexpr auto kNumber = [](auto member) { return static_cast<int>(member); };
static_assert(std::ranges::equal(kKinds<capi::Kind>, kKinds<engine::Operation::Kind>, {}, kNumber,
                                 kNumber));
static_assert(std::ranges::equal(kReductions<capi::Reduction>, kReductions<collectives::Reduction>,
                                 {}, kNumber, kNumber));

// NOLINTBEGIN(bugprone-unhandled-exception-at-new): only if a few bytes
// cannot be allocated.
template <class Step>
Thrown* caught(const Step& step) noexcept {
  try {
    step();
    return nullptr;
  } catch (const Error& error) {
    return new Thrown{error};
  } catch (const py::error_already_set& raised) {
    const Gil gil;
    if (raised.trace()) PyException_SetTraceback(raised.value().ptr(), raised.trace().ptr());
    return new Thrown{as_error(raised.value()), SharedObject(raised.value())};
  } catch (const std::bad_alloc&) {
    return new Thrown{Error(ErrorKind::out_of_memory, "out of memory")};
  } catch (const std::exception& other) {
    return new Thrown{Error(ErrorKind::usage, other.what())};
  }
}

engine::Communicator& native(capi::Communicator* group) noexcept {
  return *reinterpret_cast<engine::Communicator*>(group);
}

engine::Description description_of(const capi::Tensor& tensor) noexcept {
  return {.data = static_cast<std::byte*>(tensor.data),
          .type = reinterpret_cast<const engine::ElementType*>(tensor.type),
          .shape = {tensor.shape.data, tensor.shape.size},
          .strides = {tensor.strides, tensor.shape.size},
          .negated = tensor.negated,
          .conjugated = tensor.conjugated};
}

engine::Tensor tensor_of(const capi::Tensor& tensor) {
  return {description_of(tensor),
          tensor.symmetric ? DeviceHeap::find_on_cpu(tensor.data) : Lease()};
}

engine::Batch batch_of(const capi::Call& call) {
  const auto listed = [](capi::Array<std::int64_t> splits) {
    return std::vector(splits.data, splits.data + splits.size);
  };
  engine::Operation shared{.kind = static_cast<engine::Operation::Kind>(call.kind),
                           .reduction = static_cast<collectives::Reduction>(call.reduction),
                           .root = call.root,
                           .output_splits = listed(call.output_splits),
                           .input_splits = listed(call.input_splits)};
  engine::Batch batch;
  if (call.problem) {
    shared.problem.emplace(ErrorKind::invalid_argument, call.problem);
    batch.refuse(std::move(shared));
    return batch;
  }
  if (call.factor) std::memcpy(shared.factor.emplace().data(), call.factor, sizeof(*shared.factor));
  const std::span operations(call.operations.data, call.operations.size);
  batch.tensors.reserve(call.tensors.size);
  for (const capi::Tensor& tensor : std::span(call.tensors.data, call.tensors.size))
    batch.tensors.push_back(tensor_of(tensor));
  for (const capi::Counts counts : operations) batch.outputs += counts.outputs;
  for (const capi::Counts counts : operations) batch.add(shared, counts.outputs, counts.inputs);
  return batch;
}

Seconds timeout_for(capi::Communicator* group, const capi::Call& call) noexcept {
  return call.timeout > 0 ? Seconds(call.timeout) : native(group).timeout();
}

Thrown* run(capi::Communicator* group, const capi::Call* call) noexcept {
  return caught([&] {
    PythonCaller caller(timeout_for(group, *call));
    native(group).run(batch_of(*call), caller);
  });
}

Thrown* submit(capi::Communicator* group, const capi::Call* call, capi::Callback release,
               Request** started) noexcept {
  return caught([&] {
    engine::Submission submission{
        {release.argument, release.function}, site_of_this_thread(), timeout_for(group, *call)};
    PythonCaller caller(submission.timeout);
    *started = new Request{native(group).submit(batch_of(*call), std::move(submission), caller)};
  });
}

Thrown* post(capi::Communicator* group, const capi::Tensor* tensor, bool sending, const int* peer,
             std::int64_t tag, capi::Callback release, Request** started) noexcept {
  return caught([&] {
    // Only the pin on a symmetric output needs the site, and finding it takes the GIL.
    engine::Tensor read = tensor_of(*tensor);
    const char* site = read.lease() && !sending ? site_of_this_thread() : "";
    engine::Submission submission{
        {release.argument, release.function}, site, native(group).timeout()};
    *started = new Request{native(group).post(std::move(read), sending,
                                              peer ? std::optional(*peer) : std::nullopt, tag,
                                              std::move(submission))};
  });
}

Thrown* wait(Request* request, double timeout) noexcept {
  return caught([&] {
    PythonCaller caller{Seconds(timeout)};
    request->work->wait(caller, timeout > 0);
  });
}

void raise(const Thrown* thrown) noexcept {
  if (!thrown->interruption) return set_python_error(thrown->error);
  const py::handle exception = thrown->interruption->get();
  PyErr_SetObject(py::type::handle_of(exception).ptr(), exception.ptr());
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
          return native(group).send_at_once({description_of(*tensor), Lease()}, peer, tag);
        },
    .post = post,
    .ended = [](Request* request) noexcept { return request->work->ended(); },
    .error =
        [](Request* request) noexcept {
          const std::optional<Error> error = request->work->error();
          return error ? new Thrown{*error} : nullptr;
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
          return new Thrown{Error(ErrorKind::invalid_argument, message)};
        },
    .usage_error =
        [](const char* message) noexcept { return new Thrown{Error(ErrorKind::usage, message)}; },
    .timeout_error =
        [](const char* message) noexcept {
          return new Thrown{Error(ErrorKind::peer_timeout, message)};
        },
    .check_interrupt =
        []() noexcept { return caught([] { PythonCaller(Seconds()).check_interrupt(); }); },
    .message = [](const Thrown* thrown) noexcept { return thrown->error.what(); },
    .raise = raise,
    .forget = [](Thrown* thrown) noexcept { delete thrown; },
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

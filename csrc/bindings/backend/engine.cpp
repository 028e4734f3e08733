// The engine's Communicator and Work: for setting groups up, and for the adapter written in Python.
#include <pybind11/stl.h>

#include "bindings/memory/groups.hpp"
#include "bindings/memory/heaps.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/operands.hpp"
#include "engine/callback.hpp"
#include "engine/communicator.hpp"
#include "engine/several_hosts.hpp"
#include "engine/threads.hpp"
#include "net/exchange.hpp"

namespace symmem::bindings {
namespace {

using engine::Communicator;
using engine::Work;
using TensorLists = std::vector<std::vector<py::object>>;

/// For a call that is certain to wait for another thread, which may need the GIL.
struct Blocking {
  Blocking() : caller(Seconds()) { caller.will_block(); }
  PythonCaller caller;
};

/// Reads the tensors of one call.
class Reader {
 public:
  explicit Reader(bool asynchronous) : asynchronous_(asynchronous) {}

  engine::Tensor read(py::handle tensor, const char* name) {
    engine::Tensor found = read_cpu_tensor(tensor, name);
    // The storage, so that the memory stays whatever becomes of the tensor object.
    if (asynchronous_ && !found.lease()) storages_.append(tensor.attr("untyped_storage")());
    return found;
  }

  engine::Submission submission(Seconds timeout) && {
    return {SharedObject(std::move(storages_)).owner(), site_of_this_thread(), timeout};
  }

 private:
  const bool asynchronous_;
  py::list storages_;
};

/// `outputs` and `inputs` have a list for each operation.
std::shared_ptr<Work> start_call(Communicator& communicator, engine::Operation::Kind kind,
                                 const TensorLists& outputs, const TensorLists& inputs,
                                 bool asynchronous, double timeout, py::handle op,
                                 const std::optional<std::string>& factor, std::int64_t root,
                                 const std::vector<std::int64_t>& output_splits,
                                 const std::vector<std::int64_t>& input_splits,
                                 const std::string& problem, const std::string& label) {
  engine::Operation shared{.kind = kind,
                           .root = root,
                           .output_splits = output_splits,
                           .input_splits = input_splits,
                           .label = label};
  if (factor)
    factor->copy(reinterpret_cast<char*>(shared.factor.emplace().data()), sizeof(*shared.factor));
  engine::Batch batch;
  Reader reader(asynchronous);
  shared.problem = problem_in([&] {
    if (!problem.empty()) throw Error(ErrorKind::invalid_argument, problem);
    shared.reduction = read_reduction(op, /*bitwise=*/true);
    for (const TensorLists* side : {&outputs, &inputs}) {
      batch.outputs = batch.tensors.size();
      for (const std::vector<py::object>& list : *side) {
        for (const py::object& tensor : list)
          batch.tensors.push_back(reader.read(tensor, "the tensor"));
      }
    }
  });
  if (shared.problem) {
    batch.refuse(std::move(shared));
  } else {
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      batch.add(shared, outputs[index].size(), inputs.at(index).size());
    }
  }
  if (!asynchronous) {
    PythonCaller caller{Seconds(timeout)};
    communicator.run(batch, caller);
    return nullptr;
  }
  engine::Submission submission = std::move(reader).submission(Seconds(timeout));
  PythonCaller caller{Seconds(timeout)};
  return communicator.submit(std::move(batch), std::move(submission), caller);
}

std::shared_ptr<Work> submit_task(Communicator& communicator, std::string name, py::function task,
                                  double timeout) {
  auto run = [function = SharedObject(std::move(task))](Caller& /*caller*/) {
    in_python([&] { function.get()(); });
  };
  const engine::Submission submission{nullptr, site_of_this_thread(), Seconds(timeout)};
  PythonCaller caller{Seconds(timeout)};
  return communicator.submit(std::move(name), std::move(run), submission, caller);
}

std::shared_ptr<Work> post_message(Communicator& communicator, py::handle tensor, bool sending,
                                   std::optional<int> peer, std::int64_t tag) {
  Reader reader(/*asynchronous=*/true);
  engine::Tensor read = reader.read(tensor, "the tensor");
  return communicator.post(std::move(read), sending, peer, tag,
                           std::move(reader).submission(communicator.timeout()));
}

void connect_group(Communicator& communicator, const GroupOwner& owner,
                   std::shared_ptr<engine::Messages> messages) {
  std::unique_ptr<engine::Transport> transport = std::make_unique<engine::OneHost>();
  if (dynamic_cast<net::NetworkExchange*>(owner.group->exchange().get()))
    transport = std::make_unique<engine::SeveralHosts>();
  communicator.connect({owner.group, std::move(transport), std::move(messages)});
}

void bind_work(const py::module_& module) {
  py::class_<Work, std::shared_ptr<Work>>(module, "Work")
      .def_property_readonly("ended", &Work::ended)
      .def_property_readonly("source", &Work::source)
      .def("error",
           [](const Work& work) {
             const std::optional<Error> error = work.error();
             return error ? as_exception(*error) : py::none();
           })
      .def("wait",
           [](Work& work, std::optional<double> timeout) {
             PythonCaller caller{Seconds(timeout.value_or(0))};
             work.wait(caller, timeout.has_value());
           })
      .def("on_end",
           [](Work& work, py::function callback) {
             return work.on_end([function = SharedObject(std::move(callback))] {
               const Gil gil;
               try {
                 function.get()();
               } catch (py::error_already_set& raised) {
                 raised.discard_as_unraisable("a symmem Work's callback");
               }
             });
           })
      .def("copy_pinned",
           [](Work& work, std::uintptr_t to, std::uintptr_t from, std::size_t nbytes) {
             return work.copy_pinned({reinterpret_cast<std::byte*>(to), nbytes},
                                     reinterpret_cast<const std::byte*>(from));
           })
      .def("release", &Work::release);
}

/// A Python function that torch calls once, with a future.
struct PythonCallback {
  PythonCallback(py::object given, std::string_view name)
      : function(std::move(given)), callback(name) {}

  py::object function;
  engine::Callback callback;
};

void bind_origins(py::module_& module) {
  py::class_<PythonCallback>(module, "Callback")
      .def(py::init<py::object, std::string_view>())
      .def("__call__", [](PythonCallback& of, py::handle future) {
        return of.callback.run([&] { return of.function(future); });
      });

  module.def("set_thread_directory", [](py::function enter, py::function is_rival) {
    engine::set_thread_directory(new engine::ThreadDirectory{
        [function = SharedObject(std::move(enter))](engine::QueueId queue) {
          engine::Origin origin;
          in_python([&] {
            const py::tuple answer = function.get()(queue);
            origin.thread = to_string(answer[0]);
            origin.displaced = answer[1].cast<bool>();
          });
          return origin;
        },
        [function = SharedObject(std::move(is_rival))](const std::string& name,
                                                       engine::QueueId queue) {
          bool rival = false;
          in_python([&] { rival = function.get()(to_str(name), queue).cast<bool>(); });
          return rival;
        }});
  });
  module.def("forget_thread", engine::forget_thread);
}

void bind_kinds(const py::module_& module) {
  py::enum_<capi::Kind> kinds(module, "Kind");
  for (const capi::CollectiveSpec& spec : capi::kCollectives)
    kinds.value(to_string(to_str(spec.key).attr("upper")()).c_str(), spec.kind);
}

}  // namespace

void bind_engine(py::module_& module) {
  using namespace py::literals;
  py::module_ submodule = module.def_submodule("engine");
  bind_kinds(submodule);
  bind_work(submodule);
  bind_origins(submodule);

  py::enum_<Communicator::Parting>(submodule, "Parting")
      .value("PAUSE", Communicator::Parting::pause)
      .value("ABORT", Communicator::Parting::abort)
      .value("SHUTDOWN", Communicator::Parting::shutdown)
      .value("EXIT", Communicator::Parting::exit);

  py::class_<Communicator, std::shared_ptr<Communicator>>(submodule, "Communicator")
      .def(py::init([](double timeout, py::function reconnect) {
        return std::make_shared<Communicator>(Seconds(timeout),
                                              [function = SharedObject(std::move(reconnect))] {
                                                in_python([&] { function.get()(); });
                                              });
      }))
      .def_property(
          "timeout", [](const Communicator& of) { return of.timeout().count(); },
          [](Communicator& of, double seconds) { of.set_timeout(Seconds(seconds)); })
      .def("connect", connect_group)
      .def("disconnect",
           [](Communicator& communicator, py::handle why, Communicator::Parting parting) {
             const Error error = as_error(why);
             const Blocking unlocked;
             communicator.disconnect(error, parting);
           })
      .def("start", start_call, "kind"_a, "outputs"_a, "inputs"_a, "asynchronous"_a, "timeout"_a,
           "op"_a = "sum", "factor"_a = py::none(), "root"_a = 0, "output_splits"_a = py::tuple(),
           "input_splits"_a = py::tuple(), "problem"_a = "", "label"_a = "")
      .def("submit", submit_task)
      .def("post", post_message)
      .def("drain",
           [](Communicator& communicator, py::handle why) {
             const Error error = as_error(why);
             PythonCaller caller(communicator.timeout());
             communicator.drain(error, caller);
           })
      .def("flush", [](Communicator& communicator) {
        PythonCaller caller(communicator.timeout());
        communicator.flush(caller);
      });

  submodule.def("is_symmetric", [](std::uintptr_t address) {
    return static_cast<bool>(DeviceHeap::find_on_cpu(reinterpret_cast<const void*>(address)));
  });
  submodule.def("wait_for_tasks", [](double seconds) {
    const Blocking unlocked;
    engine::wait_for_tasks(Seconds(seconds));
  });
}

}  // namespace symmem::bindings

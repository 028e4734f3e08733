// The engine's Communicator, with which Python sets groups up, ends them, and sums sparse tensors.
#include <pybind11/stl.h>

#include "bindings/memory/groups.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/operands.hpp"
#include "engine/callback.hpp"
#include "engine/communicator.hpp"
#include "engine/hosts/exchange.hpp"
#include "engine/hosts/several_hosts.hpp"
#include "engine/ring_order.hpp"
#include "engine/threads.hpp"

namespace symmem::bindings {
namespace {

using engine::Communicator;
using engine::Work;

/// Gives up the GIL around a call that is certain to wait for a thread which may need it.
struct GilRelease {
  GilRelease() : caller(Seconds()) { caller.will_block(); }
  PythonCaller caller;
};

/// Gathers CPU tensors of any sizes. Errors name `label`. All ranks raise if one has a `problem`.
void gather_tensors(Communicator& communicator, const std::vector<py::object>& outputs,
                    py::handle input, double timeout, const std::string& label,
                    const std::string& problem) {
  engine::Operation operation{.kind = engine::Operation::Kind::all_gather_list, .label = label};
  engine::Batch batch;
  operation.problem = problem_in([&] {
    if (!problem.empty()) throw Error(ErrorKind::invalid_argument, problem);
    for (const py::object& output : outputs)
      batch.tensors.push_back(read_cpu_tensor(output, "the tensor"));
    batch.outputs = outputs.size();
    batch.tensors.push_back(read_cpu_tensor(input, "the tensor"));
  });
  if (operation.problem) {
    batch.refuse(std::move(operation));
  } else {
    batch.add(operation, outputs.size(), 1);
  }
  PythonCaller caller{Seconds(timeout)};
  communicator.run(batch, caller);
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

/// Whether groups on one host reduce as NCCL does. Emulation sets it before there is any group.
bool& uses_ring_order() {
  static bool flag = false;
  return flag;
}

void connect_group(Communicator& communicator, const GroupOwner& owner,
                   std::shared_ptr<engine::Messages> messages) {
  std::unique_ptr<engine::Transport> transport = std::make_unique<engine::OneHost>();
  if (uses_ring_order()) transport = std::make_unique<engine::RingOrder>();
  if (const auto across =
          std::dynamic_pointer_cast<engine::NetworkExchange>(owner.group->exchange()))
    transport = std::make_unique<engine::SeveralHosts>(across->network());
  communicator.connect({owner.group, std::move(transport), std::move(messages)});
}

/// A Python function that torch calls once, with a future.
struct PythonCallback {
  PythonCallback(py::object given, std::string_view name)
      : function(std::move(given)), callback(name) {}

  py::object function;
  engine::FutureCallback callback;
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
          engine::CallOrigin origin;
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

}  // namespace

void bind_engine(py::module_& module) {
  py::module_ submodule = module.def_submodule("engine");
  bind_origins(submodule);

  // Python only hands a Work on to the c10d backend.
  const py::class_<Work, std::shared_ptr<Work>> work(submodule, "Work");

  py::enum_<Communicator::CloseReason>(submodule, "CloseReason")
      .value("PAUSE", Communicator::CloseReason::pause)
      .value("ABORT", Communicator::CloseReason::abort)
      .value("SHUTDOWN", Communicator::CloseReason::shutdown)
      .value("EXIT", Communicator::CloseReason::exit);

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
           [](Communicator& communicator, py::handle why, Communicator::CloseReason reason) {
             const Error error = as_error(why);
             const GilRelease unlocked;
             communicator.disconnect(error, reason);
           })
      .def("all_gather", gather_tensors)
      .def("submit", submit_task)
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

  submodule.def("use_ring_order", [] { uses_ring_order() = true; });
  submodule.def("wait_for_tasks", [](double seconds) {
    const GilRelease unlocked;
    engine::wait_for_tasks(Seconds(seconds));
  });
}

}  // namespace symmem::bindings

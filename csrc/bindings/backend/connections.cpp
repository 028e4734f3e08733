// The parts of a Communicator's connection, made from what Python's set-up has gathered.
#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "bindings/memory/groups.hpp"
#include "bindings/memory/heaps.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/errors.hpp"
#include "engine/hosts/exchange.hpp"
#include "engine/hosts/fabric.hpp"
#include "engine/messages.hpp"
#include "p2p/shared_fabric.hpp"

namespace symmem::bindings {
namespace {

/// Python's share of a Network, which it gives up at a known time, and without the GIL.
struct NetworkOwner {
  std::shared_ptr<engine::Network> network;
};

NetworkOwner open_network(std::uintptr_t table, std::uintptr_t gloo, int rank, int size) {
  const auto& functions = *reinterpret_cast<const capi::GlooTable*>(table);
  if (functions.version != capi::GlooTable::kVersion) {
    throw Error(ErrorKind::backend_unavailable,
                "symmem._C is older or newer than its sources; reinstall");
  }
  const py::gil_scoped_release unlocked;
  return {engine::Network::open(functions, reinterpret_cast<capi::Gloo*>(gloo), rank, size)};
}

template <p2p::Presence Wanted>
std::vector<int> ranks_that_are(engine::Messages& messages) {
  const py::gil_scoped_release unlocked;
  return messages.ranks_that_are(Wanted);
}

void bind_network(py::module_& module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  py::class_<NetworkOwner>(module, "Network")
      .def(py::init(&open_network))
      .def(
          "await_connections",
          [](const NetworkOwner& of, double seconds) {
            return of.network->await_connections(Seconds(seconds));
          },
          Unlocked())
      .def("close_in_children",
           [](const NetworkOwner& of, const std::vector<int>& sockets) {
             of.network->close_in_children(sockets);
           })
      .def("hurry", [](const NetworkOwner& of) { of.network->hurry(); })
      .def(
          "release", [](NetworkOwner& of) { of.network.reset(); }, Unlocked())
      .def("messages",
           [](const NetworkOwner& of) {
             return std::make_shared<engine::Messages>(
                 std::make_unique<engine::NetworkFabric>(of.network));
           })
      .def("group", [](const NetworkOwner& of, std::vector<int> world_ranks,
                       std::vector<int> leaders, const GroupOwner& here) {
        auto exchange = std::make_shared<engine::NetworkExchange>(
            std::move(leaders), here.group->exchange(), of.network);
        return std::make_unique<GroupOwner>(std::make_shared<Group>(
            of.network->rank(), std::move(world_ranks), std::move(exchange)));
      });
}

}  // namespace

void bind_connections(py::module_& module) {
  py::module_ submodule = module.attr("engine");

  py::class_<engine::Messages, std::shared_ptr<engine::Messages>>(submodule, "Messages")
      .def("dead_ranks", ranks_that_are<p2p::Presence::dead>)
      .def("present_ranks", ranks_that_are<p2p::Presence::present>)
      .def("stop_sending",
           [](engine::Messages& messages, py::handle why) {
             const Error error = as_error(why);
             const py::gil_scoped_release unlocked;
             messages.stop_sending(error);
           })
      .def("await_last_messages",
           [](engine::Messages& messages, double timeout) {
             PythonCaller caller{Seconds(timeout)};
             caller.will_block();
             return messages.await_last_messages(caller);
           })
      .def_static("ring_file", &p2p::SharedFabric::create_file)
      .def_static("over_rings", [](std::shared_ptr<host::Endpoint> endpoint,
                                   std::vector<std::shared_ptr<host::Peer>> peers, int fd,
                                   DeviceHeap& charged_heap) {
        return std::make_shared<engine::Messages>(std::make_unique<p2p::SharedFabric>(
            host::LocalRanks{std::move(endpoint), std::move(peers)},
            host::SharedFile(host::Descriptor::duplicate(fd)), charged_heap));
      });

  bind_network(submodule);
}

}  // namespace symmem::bindings

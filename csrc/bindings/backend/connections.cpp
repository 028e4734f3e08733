// The parts of a Communicator's connection, made from what Python's set-up has gathered.
#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "bindings/memory/groups.hpp"
#include "bindings/memory/heaps.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/errors.hpp"
#include "engine/messages.hpp"
#include "net/exchange.hpp"
#include "p2p/shared_fabric.hpp"
#include "p2p/socket_fabric.hpp"

namespace symmem::bindings {
namespace {

/// Takes the descriptors out of Python's sockets. This rank's own place has None.
net::Sockets adopt(const std::vector<py::object>& given) {
  net::Sockets sockets;
  for (const py::object& socket : given) {
    sockets.push_back(socket.is_none()
                          ? nullptr
                          : std::make_unique<net::Socket>(socket.attr("detach")().cast<int>()));
  }
  return sockets;
}

}  // namespace

void bind_connections(py::module_& module) {
  py::module_ submodule = module.attr("engine");

  py::class_<engine::Messages, std::shared_ptr<engine::Messages>>(submodule, "Messages")
      .def("dead_ranks", &engine::Messages::dead_ranks, py::call_guard<py::gil_scoped_release>())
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
      .def_static(
          "over_rings",
          [](std::shared_ptr<host::Endpoint> endpoint,
             std::vector<std::shared_ptr<host::Peer>> peers, int fd, DeviceHeap& charged_heap) {
            return std::make_shared<engine::Messages>(std::make_unique<p2p::SharedFabric>(
                host::LocalRanks{std::move(endpoint), std::move(peers)},
                host::SharedFile(host::Descriptor::duplicate(fd)), charged_heap));
          })
      .def_static("over_sockets", [](const std::vector<py::object>& sockets) {
        return std::make_shared<engine::Messages>(
            std::make_unique<p2p::SocketFabric>(adopt(sockets)));
      });

  submodule.def("group_over_sockets",
                [](int rank, std::vector<int> world_ranks, std::vector<int> leaders,
                   const GroupOwner& here, const std::vector<py::object>& sockets) {
                  auto exchange = std::make_shared<net::NetworkExchange>(
                      std::move(leaders), here.group->exchange(), adopt(sockets));
                  return std::make_unique<GroupOwner>(
                      std::make_shared<Group>(rank, std::move(world_ranks), std::move(exchange)));
                });
}

}  // namespace symmem::bindings

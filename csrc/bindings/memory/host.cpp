// The host back end, and the descriptors that Python passes between processes for it.
#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "bindings/memory/groups.hpp"
#include "bindings/memory/heaps.hpp"
#include "bindings/movers/mover.hpp"
#include "host/backend.hpp"
#include "host/exchange.hpp"
#include "host/exit.hpp"

namespace symmem::bindings {

using host::Endpoint;
using host::Peer;
using host::SharedMemoryExchange;
using EndpointIds = std::vector<host::EndpointId>;

void bind_host(py::module_& module) {
  module.attr("MAX_PROCESSES_PER_HOST") = host::HolderTable::kSlots;

  py::class_<Peer, std::shared_ptr<Peer>>(module, "Peer")
      .def_property_readonly("id", &Peer::id)
      .def_property_readonly("dead", &Peer::dead);

  py::class_<Endpoint, std::shared_ptr<Endpoint>>(module, "Endpoint")
      .def(py::init<>())
      .def_property_readonly("id", &Endpoint::id)
      .def_property_readonly("descriptors",
                             [](const Endpoint& endpoint) {
                               return std::vector{endpoint.holder_table().file().fd(),
                                                  endpoint.liveness_pipe()};
                             })
      .def("attach", &Endpoint::attach)
      .def("notice_deaths", &Endpoint::notice_deaths)
      .def("check_old_views",
           [](Endpoint& endpoint, const DeviceHeap& heap, const EndpointIds& left_out) {
             heap.check_old_views(endpoint.slots_of_living(left_out) != 0);
           })
      .def("revoke",
           [](Endpoint& endpoint, DeviceHeap& heap, const EndpointIds& excluded,
              const EndpointIds& staying) {
             const py::gil_scoped_release unlocked;  // Moving blocks can take a while.
             heap.revoke({endpoint.slots_of_living(excluded)}, {endpoint.slots_of_living(staying)});
           })
      .def("reset_ticket_lock",
           [](const Endpoint& endpoint) { endpoint.holder_table().ticket_lock().reset(); })
      .def("note_finalize",
           [](const Endpoint& endpoint) {
             using enum host::HolderTable::Exit;
             const host::HolderTable& table = endpoint.holder_table();
             if (table.exit() == unknown) table.set_exit(finished);
           })
      .def("note_exit",
           [](std::shared_ptr<Endpoint> endpoint) {
             // The callback keeps the liveness pipe open until the exit status is known.
             using enum host::HolderTable::Exit;
             endpoint->holder_table().set_exit(raised);
             host::at_exit([kept = std::move(endpoint)](bool succeeded) {
               if (succeeded) kept->holder_table().set_exit(finished);
             });
           })
      .def("open_heap",
           [](const std::shared_ptr<Endpoint>& endpoint, DeviceHeap& heap,
              const HeapOptions& options, std::size_t machine_bytes) {
             heap.open(std::make_shared<host::HostBackend>(endpoint, machine_bytes), options);
             heap.mover = host_mover();
           })
      .def("join", [](const std::shared_ptr<Endpoint>& endpoint, int rank,
                      std::vector<int> world_ranks, std::vector<std::shared_ptr<Peer>> peers,
                      int exchange_fd, std::size_t index, DeviceHeap& charged_heap) {
        const host::SharedFile file(host::Descriptor::duplicate(exchange_fd));
        auto shared =
            std::make_shared<SharedMemoryExchange>(endpoint, std::move(peers), file, index);
        return std::make_unique<GroupOwner>(
            std::make_shared<Group>(rank, std::move(world_ranks), std::move(shared)), &charged_heap,
            SharedMemoryExchange::kBytesPerRank);
      });

  module.def("report_exit", host::report_exit);

  py::class_<host::SharedFile>(module, "SharedFile")
      .def_static("workspace", &SharedMemoryExchange::create_file)
      .def_property_readonly("fd", &host::SharedFile::fd);
}

}  // namespace symmem::bindings

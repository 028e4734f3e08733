// The host back end, and the descriptors that Python passes between processes for it.
#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "bindings/groups.hpp"
#include "bindings/heaps.hpp"
#include "host/backend.hpp"
#include "host/board.hpp"

namespace symmem::bindings {

using host::Board;
using host::Node;
using host::Peer;

void bind_host(py::module_& module) {
  module.attr("MAX_PROCESSES_PER_HOST") = host::Ledger::kSeats;

  py::class_<Peer, std::shared_ptr<Peer>>(module, "Peer")
      .def_property_readonly("dead", &Peer::dead);

  py::class_<Node, std::shared_ptr<Node>>(module, "Node")
      .def(py::init<>())
      .def_property_readonly("id", &Node::id)
      .def_property_readonly(
          "descriptors",
          [](const Node& node) { return std::vector{node.ledger().file().fd(), node.lifeline()}; })
      .def("meet", &Node::meet)
      .def("open_heap",
           [](const std::shared_ptr<Node>& node, DeviceHeap& heap, const HeapOptions& options,
              std::size_t machine_bytes) {
             heap.open(std::make_shared<host::HostBackend>(node, machine_bytes), options);
           })
      .def("join",
           [](const std::shared_ptr<Node>& node, int rank, std::vector<int> world_ranks,
              std::vector<std::shared_ptr<Peer>> peers, int board_fd, DeviceHeap& accountant) {
             const host::SharedFile file(host::Descriptor::duplicate(board_fd));
             auto board = std::make_shared<Board>(node, std::move(peers), file);
             return std::make_unique<GroupOwner>(
                 std::make_shared<Group>(rank, std::move(world_ranks), std::move(board)),
                 &accountant, Board::kBytesPerRank);
           });

  py::class_<host::SharedFile>(module, "BoardFile")
      .def(py::init(&Board::create_file))
      .def_property_readonly("fd", &host::SharedFile::fd);
}

}  // namespace symmem::bindings

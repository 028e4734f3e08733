// The NVSHMEM back end. symmem/_backends/nvshmem runs the rounds that make these calls safe.
#include <pybind11/stl.h>

#include "bindings/gpu/gpu.hpp"
#include "bindings/python/caller.hpp"
#include "collectives/cuda/call.hpp"
#include "host/peer.hpp"
#include "nvshmem/backend.hpp"
#include "nvshmem/call_info.hpp"
#include "nvshmem/kernel_sources.hpp"
#include "nvshmem/links.hpp"

namespace symmem::bindings {
namespace {

using nvshmem::Address;
using nvshmem::NvshmemCalls;
using nvshmem::Session;

/// Runs `work` without the GIL.
template <class Work>
decltype(auto) blocking(const Work& work) {
  PythonCaller caller(Seconds::zero());
  caller.will_block();
  return work();
}

py::bytes unique_id(const NvshmemCalls& calls) {
  nvshmem::UniqueId id;
  if (const int result = blocking([&] { return calls.unique_id(&id); }); result != 0) {
    throw Error(ErrorKind::backend_unavailable,
                "NVSHMEM could not open its bootstrap socket (result ", result,
                "); see NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME");
  }
  return {text_of(bytes_of(id))};
}

void join(Session& session, std::string_view id, int rank, int ranks, double timeout) {
  const auto parsed = id.empty() ? nvshmem::UniqueId{} : peek<nvshmem::UniqueId>(bytes_of_text(id));
  PythonCaller caller{Seconds(timeout)};
  session.join(parsed, rank, ranks, caller);
}

void start(Session& session, const GroupOwner& world,
           std::map<int, std::shared_ptr<host::Peer>> neighbours,
           std::map<int, std::string> without_atomics) {
  auto find_dead = [peers = std::move(neighbours)](bool only_failed) -> std::optional<int> {
    for (const auto& [rank, peer] : peers) {
      if (!peer->dead()) continue;
      if (!only_failed || peer->holder_table().exit() != host::HolderTable::Exit::finished)
        return rank;
    }
    return std::nullopt;
  };
  blocking([&] { session.start(world.group, std::move(find_dead), std::move(without_atomics)); });
}

nvshmem::CudaBackend::WorldBarrier world_barrier(Session& session, const GroupOwner& world) {
  const nvshmem::Route& route = session.lanes().open_for_fences(world.group);
  return [&session, &route](nvshmem::Stream stream, Seconds timeout) {
    collectives::cuda::launch_mapped({.session = session,
                                      .route = route,
                                      .stream = stream,
                                      .site = "the reuse of a MemPool's block",
                                      .timeout = timeout,
                                      .info = nvshmem::call_info_of({.name = "barrier"})});
  };
}

void open_heap(const std::shared_ptr<Session>& session, DeviceHeap& heap,
               const HeapOptions& options, const GroupOwner& world, bool networked,
               const py::object& backend) {
  const bool one_kernel = !networked && session->workspaces().size() <= nvshmem::kMostMappedRanks;
  heap.open(std::make_shared<nvshmem::CudaBackend>(
                session, networked, one_kernel ? world_barrier(*session, world) : nullptr, heap),
            options);
  heap.bind_world(world.group);
  const auto check_world = [of = py::handle(backend)] {
    in_python([of] { of.attr("check_world")(); });
  };
  session->modules().set_compiler([of = py::handle(backend)](const char* name) {
    nvshmem::Modules::Image image;
    in_python([&] {
      std::tie(image.code, image.threads) =
          of.attr("compile")(name).cast<std::pair<std::string, unsigned>>();
    });
    return image;
  });
  heap.mover = heap.gpu = std::make_shared<Gpu>(session, heap, check_world, backend);
}

bool has_joined(Address storage, const GroupOwner& owner) {
  const Lease lease = DeviceHeap::find(nvshmem::pointer_to(storage));
  return lease && lease.heap().find_rendezvous(lease, *owner.group) != nullptr;
}

void bind_libraries(py::module_& module) {
  module.def("kernel_sources", nvshmem::kernel_sources);
  module.def("driver_version", [] {
    int version = 0;
    nvshmem::check(nvshmem::driver().version(&version), "reading its version");
    return version;
  });

  module.def("fabric_of", [](const std::string& bus) {
    return blocking([&] { return nvshmem::fabric_of(bus); });
  });
  module.def("why_no_atomics", [](const std::string& own_bus, const std::string& peer_bus) {
    return blocking([&] { return nvshmem::why_no_atomics(own_bus, peer_bus); });
  });

  py::class_<nvshmem::DeviceFacts>(module, "DeviceFacts")
      .def(py::init(&nvshmem::describe_device))
      .def_readonly("name", &nvshmem::DeviceFacts::name)
      .def_readonly("bus", &nvshmem::DeviceFacts::bus)
      .def_readonly("capability", &nvshmem::DeviceFacts::capability)
      .def_readonly("memory", &nvshmem::DeviceFacts::memory)
      .def_readonly("heap_can_grow", &nvshmem::DeviceFacts::heap_can_grow);

  py::class_<NvshmemCalls>(module, "Library")
      .def(py::init(&nvshmem::open_nvshmem))
      .def_property_readonly("version",
                             [](const NvshmemCalls& calls) {
                               auto [major, minor, patch] = std::array<int, 3>{};
                               calls.version(&major, &minor, &patch);
                               return std::tuple(major, minor, patch);
                             })
      .def_property_readonly("status", [](const NvshmemCalls& calls) { return calls.status(); })
      .def_property_readonly(
          "place",
          [](const NvshmemCalls& calls) { return std::pair(calls.my_pe(), calls.n_pes()); })
      .def("unique_id", unique_id);

  py::class_<nvshmem::Growth>(module, "Growth")
      .def(py::init<std::size_t, std::size_t, std::size_t, std::string, bool>(), py::kw_only(),
           py::arg("granule"), py::arg("ceiling"), py::arg("ranks_on_card"), py::arg("fixed"),
           py::arg("shared"));

  py::class_<nvshmem::TeamRules>(module, "TeamRules")
      .def(py::init<std::size_t, bool, bool, bool, std::size_t>(), py::kw_only(), py::arg("most"),
           py::arg("start_is_unset"), py::arg("copies_at_once"), py::arg("shares_multicast"),
           py::arg("network_radix"));
}

}  // namespace

void bind_nvshmem(py::module_& parent) {
  py::module_ module = parent.def_submodule("nvshmem");
  bind_libraries(module);
  module.attr("WORKSPACE_BYTES") = Session::kWorkspaceBytes;
  module.def("has_joined", has_joined);
  module.def("contains", [](DeviceHeap& heap, Address address) {
    return static_cast<bool>(heap.lease_at(nvshmem::pointer_to(address)));
  });

  py::class_<Session, std::shared_ptr<Session>>(module, "Session")
      .def(py::init([](const NvshmemCalls& calls, int ordinal, const std::string& image,
                       const nvshmem::Growth& growth, const nvshmem::TeamRules& teams) {
        return blocking([&] {
          return std::make_shared<Session>(
              calls,
              std::make_shared<nvshmem::Device>(ordinal, image,
                                                static_cast<int>(growth.ranks_on_card)),
              growth, teams);
        });
      }))
      .def_property_readonly(
          "maps_all",
          [](const Session& of) { return std::ranges::count(of.workspaces(), nullptr) == 0; })
      .def_property_readonly("has_captured_collectives", &Session::has_captured_collectives)
      .def_property_readonly("backed_bytes", &Session::backed_bytes)
      .def_property_readonly("free_memory", [](Session& of) { return of.device().free_memory(); })
      .def("check_room", &Session::check_room)
      .def("check_faults", [](Session& of) { of.check_faults(); })
      .def("check_usable", [](Session& of) { of.check_usable(); })
      .def("join", join)
      .def("start", start)
      .def("open_heap", open_heap)
      .def("end", [](Session& of) { blocking([&] { of.end(); }); })
      .def("capturing",
           [](const Session& of, std::uintptr_t stream) {
             return of.device().capture_on(to_stream(stream)).has_value();
           })
      .def("drain",
           [](Session& of, double timeout) {
             PythonCaller caller{Seconds(timeout)};
             of.drain(caller);
           })
      .def("drain_at_exit", [](Session& of, double timeout) {
        PythonCaller caller{Seconds(timeout)};
        of.drain_at_exit(caller);
      });
}

}  // namespace symmem::bindings

// The NVSHMEM back end. symmem/_backends/nvshmem runs the rounds that make these calls safe.
#include "bindings/nvshmem.hpp"

#include <pybind11/stl.h>

#include "bindings/caller.hpp"
#include "bindings/groups.hpp"
#include "bindings/handles.hpp"
#include "bindings/tensors.hpp"
#include "collectives/cuda_transfers.hpp"
#include "host/peer.hpp"
#include "signals/device_signals.hpp"
#include "signals/device_sources.hpp"

namespace symmem::bindings {
namespace {

using nvshmem::Address;
using nvshmem::NvshmemCalls;
using nvshmem::Session;

nvshmem::Stream to_stream(std::uintptr_t handle) {
  return reinterpret_cast<nvshmem::Stream>(nvshmem::pointer_to(handle));
}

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
           std::map<int, std::shared_ptr<host::Peer>> neighbours) {
  auto find_dead = [peers = std::move(neighbours)]() -> std::optional<int> {
    for (const auto& [rank, peer] : peers) {
      if (peer->dead()) return rank;
    }
    return std::nullopt;
  };
  blocking([&] { session.start(world.group, std::move(find_dead)); });
}

/// A tensor of bytes that owns nothing.
py::object workspace(const Session& session, const DeviceHeap& heap) {
  static constexpr std::int64_t kSize = Session::kWorkspaceBytes;
  static constexpr std::int64_t kStride = 1;
  // torch copies the description while it imports it, and afterwards only calls the deleter.
  static dlpack::ManagedTensor managed;
  constexpr dlpack::DataType kByte{dlpack::DataType::kUnsigned, 8, 1};
  managed = {{1, 0},
             nullptr,
             [](dlpack::ManagedTensor* /*self*/) {},
             0,
             {session.workspace(), heap.dlpack_device, 1, kByte, &kSize, &kStride, 0}};
  void* imported = nullptr;
  if (torch_api().import_managed(&managed, &imported) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(imported));
}

/// One round, in which all ranks must make the same call. Says whether their `words` are equal too.
bool agree(const GroupOwner& owner, std::string_view name, std::uint64_t nbytes,
           std::string_view dtype, std::string_view mode, std::optional<int> root,
           const std::array<std::uint64_t, 2>& words, double timeout) {
  PythonCaller caller{Seconds(timeout)};
  Collective collective(*owner.group, {name, nbytes, dtype, mode, root}, caller);
  return std::ranges::all_of(collective.round(bytes_of(words)), [&](Bytes theirs) {
    return std::ranges::equal(theirs, bytes_of(words));
  });
}

bool has_joined(Address storage, const GroupOwner& owner) {
  const Lease lease = DeviceHeap::find(nvshmem::pointer_to(storage));
  return lease && lease.heap().find_rendezvous(lease, *owner.group) != nullptr;
}

collectives::Transfer transfer(Address to, Address from, std::size_t nbytes,
                               std::uintptr_t stream) {
  return {nvshmem::pointer_to(to), nvshmem::pointer_to(from), nbytes, to_stream(stream)};
}

auto one_sided(void (*call)(Session&, const collectives::Transfer&, int)) {
  return [call](Session& session, Address to, Address from, std::size_t nbytes, int pe,
                std::uintptr_t stream) {
    blocking([&] { call(session, transfer(to, from, nbytes, stream), pe); });
  };
}

void bind_libraries(py::module_& module) {
  module.def("kernel_sources", signals::kernel_sources);
  module.def("driver_version", [] {
    int version = 0;
    nvshmem::check(nvshmem::driver().version(&version), "reading its version");
    return version;
  });

  py::class_<nvshmem::DeviceFacts>(module, "DeviceFacts")
      .def(py::init(&nvshmem::describe_device))
      .def_readonly("name", &nvshmem::DeviceFacts::name)
      .def_readonly("bus", &nvshmem::DeviceFacts::bus)
      .def_readonly("capability", &nvshmem::DeviceFacts::capability)
      .def_readonly("memory", &nvshmem::DeviceFacts::memory);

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
      .def(py::init<std::size_t, std::size_t, std::size_t, bool, bool>(), py::kw_only(),
           py::arg("granule"), py::arg("ceiling"), py::arg("ranks_on_card"), py::arg("fixed"),
           py::arg("shared"));
}

void bind_teams(py::class_<Session, std::shared_ptr<Session>>& session) {
  session.def_property_readonly("teams_created", &Session::teams_created)
      .def_property_readonly("has_multicast",
                             [](const Session& of) {
                               return blocking([&] {
                                 return Session::LockedApi(of)->multicast_pointer(
                                            nvshmem::kSharedTeam, of.workspace()) != nullptr;
                               });
                             })
      .def("team_of",
           [](const Session& of, const GroupOwner& owner) { return of.team_of(*owner.group); })
      .def("team_id",
           [](const Session& of) {
             std::uint64_t id = 0;
             if (blocking([&] { return Session::LockedApi(of)->team_unique_id(&id); }) == 0)
               return id;
             throw Error(ErrorKind::backend_unavailable, "NVSHMEM could not name a new team");
           })
      .def("forget_team",
           [](Session& of, const GroupOwner& owner) { of.forget_team(*owner.group); })
      .def("create_team", [](Session& of, const GroupOwner& owner, std::uint64_t id) {
        return blocking([&] { return of.create_team(*owner.group, id); });
      });
}

void bind_streams(py::class_<Session, std::shared_ptr<Session>>& session) {
  session
      .def("capturing",
           [](const Session& of, std::uintptr_t stream) {
             return of.device().capturing(to_stream(stream));
           })
      .def("follow_mark",
           [](const Session& of, std::uintptr_t stream) {
             blocking([&] { of.device().follow_mark(to_stream(stream)); });
           })
      .def("mark",
           [](const Session& of, std::uintptr_t stream) {
             blocking([&] { of.device().mark(to_stream(stream)); });
           })
      .def("drain",
           [](Session& of, double timeout) {
             PythonCaller caller{Seconds(timeout)};
             of.drain(caller);
           })
      .def("move",
           [](Session& of, collectives::Movement movement, nvshmem::Team team, Address to,
              Address from, std::size_t nbytes, int root, std::uintptr_t stream) {
             blocking([&] {
               collectives::move_on_stream(of, team, movement, transfer(to, from, nbytes, stream),
                                           root);
             });
           })
      .def("put", one_sided(collectives::put_on_stream))
      .def("get", one_sided(collectives::get_on_stream));
}

}  // namespace

nvshmem::Stream current_stream(const DeviceHeap& heap) {
  return to_stream(heap.current_stream().cast<std::uintptr_t>());
}

void bind_nvshmem(py::module_& parent) {
  py::module_ module = parent.def_submodule("nvshmem");
  bind_libraries(module);
  module.attr("WORKSPACE_BYTES") = Session::kWorkspaceBytes;
  module.def("agree", agree);
  module.def("has_joined", has_joined);
  module.def("contains", [](DeviceHeap& heap, Address address) {
    return static_cast<bool>(heap.lease_at(nvshmem::pointer_to(address)));
  });
  module.def("world_rank", [](const Handle& handle, int rank) {
    const Lease lease = handle.lease();
    return static_cast<const nvshmem::CudaMapping&>(*handle.rendezvous(lease).mapping)
        .pes.at(static_cast<std::size_t>(rank));
  });

  py::enum_<collectives::Movement>(module, "Movement")
      .value("broadcast", collectives::Movement::broadcast)
      .value("all_gather", collectives::Movement::all_gather)
      .value("all_to_all", collectives::Movement::all_to_all);

  py::class_<Session, std::shared_ptr<Session>> session(module, "Session");
  session
      .def(py::init([](const NvshmemCalls& calls, int ordinal, const std::string& image,
                       const nvshmem::Growth& growth) {
        return blocking([&] {
          auto device = std::make_shared<nvshmem::Device>(ordinal, image, signals::kSignalKernel);
          return std::make_shared<Session>(calls, std::move(device), growth);
        });
      }))
      .def_property_readonly("limited", &Session::limited)
      .def_property_readonly("mapped", &Session::mapped)
      .def("check_room", &Session::check_room)
      .def("check_faults", &Session::check_faults)
      .def("check_usable", &Session::check_usable)
      .def("join", join)
      .def("start", start)
      .def("end", [](Session& of) { blocking([&] { of.end(); }); })
      .def("workspace", workspace)
      .def("open_heap",
           [](const std::shared_ptr<Session>& of, DeviceHeap& heap, const HeapOptions& options,
              const GroupOwner& world, bool networked, py::function current_stream) {
             heap.current_stream = std::move(current_stream);
             heap.open(std::make_shared<nvshmem::CudaBackend>(of, networked, heap), options);
             heap.bind_world(world.group);
           });
  bind_teams(session);
  bind_streams(session);
}

}  // namespace symmem::bindings

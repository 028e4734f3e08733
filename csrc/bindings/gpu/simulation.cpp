// Several ranks in one process, each with a workspace and a stream on one GPU. Processes that share
// a card take turns on it, so this is the only way for one card to run the barriers concurrently.
// It serves a test and a benchmark, and needs no NVSHMEM.
#include <numeric>

#include "bindings/gpu/gpu.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/site.hpp"
#include "collectives/cuda/call.hpp"
#include "nvshmem/call_info.hpp"

namespace symmem::bindings {
namespace {

class SimulatedRanks {
 public:
  SimulatedRanks(int ordinal, const std::string& image, std::size_t ranks, double timeout)
      : session_({}, std::make_shared<nvshmem::Device>(ordinal, image, checked(ranks)), {}, {}),
        route_{std::vector<int>(ranks), std::vector<std::uint8_t>(ranks), 0, true},
        timeout_(timeout) {
    std::iota(route_.pes.begin(), route_.pes.end(), 0);
    session_.simulate(ranks);
  }

  /// Queues one rank's part of a call. Reductions are sums of float32, and the root is rank 0.
  void launch(std::uint32_t rank, std::string_view name, nvshmem::Address output,
              nvshmem::Address input, std::size_t piece, bool counterparts, std::uintptr_t stream) {
    if (rank >= route_.pes.size()) throw Error(ErrorKind::invalid_argument, "no rank ", rank);
    route_.rank = rank;
    collectives::cuda::launch_mapped(
        {.session = session_,
         .route = route_,
         .stream = to_stream(stream),
         .site = site_or_unknown(),
         .timeout = timeout_,
         .info = nvshmem::call_info_of({.name = name, .nbytes = piece, .dtype = "float32"}),
         .kind = kind_named(name),
         .scalar = collectives::Scalar::f32,
         .reduction = collectives::Reduction::sum,
         .piece = piece,
         .input = nvshmem::pointer_to(input),
         .serial = counterparts ? 1U : 0U,
         .output = nvshmem::pointer_to(output)});
  }

  void check_faults() const { session_.check_faults(); }

 private:
  static int checked(std::size_t ranks) {
    if (ranks >= 2 && ranks <= nvshmem::kMostMappedRanks) return static_cast<int>(ranks);
    throw Error(ErrorKind::invalid_argument, "ranks must be from 2 to ", nvshmem::kMostMappedRanks);
  }

  static collectives::cuda::Kind kind_named(std::string_view name) {
    using enum collectives::cuda::Kind;
    if (name == "barrier") return barrier;
    if (name == "all_reduce") return all_reduce;
    if (name == "broadcast") return broadcast;
    if (name == "all_gather") return all_gather;
    if (name == "reduce_scatter") return reduce_scatter;
    if (name == "all_to_all") return all_to_all;
    throw Error(ErrorKind::invalid_argument, "simulated ranks cannot call ", name);
  }

  nvshmem::Session session_;
  nvshmem::Route route_;
  const Seconds timeout_;
};

}  // namespace

void bind_simulated_ranks(py::module_& module) {
  py::class_<SimulatedRanks>(module, "SimulatedRanks")
      .def(py::init<int, const std::string&, std::size_t, double>())
      .def("launch", &SimulatedRanks::launch)
      .def("check_faults", &SimulatedRanks::check_faults);
}

}  // namespace symmem::bindings

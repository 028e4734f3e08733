// The engine's collectives on a Group, for symmem.ops and for the kernels of install().
//
// Each takes the rules that apply to its operands: None for those of symmem.ops, TRACED for the
// same but that no operand need be symmetric, and a timeout in seconds for any CPU tensor.
#include <pybind11/stl.h>

#include "bindings/gpu/gpu.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/eager.hpp"
#include "bindings/python/operands.hpp"
#include "engine/arguments.hpp"

namespace symmem::bindings {
namespace {

using Timeout = std::optional<double>;
constexpr double kTraced = -1;

/// Each is null if the collective has no such argument. Without `out`, it works in place.
struct Arguments {
  py::handle out{};
  py::handle tensor{};
  py::handle op{};
  py::handle root{};
  py::handle splits{};
};

/// Applies the rules of symmem.ops to the operands, and says whether they are on a GPU.
bool read_ops_operands(const Arguments& given, bool traced, engine::Tensor& out,
                       engine::Tensor& tensor) {
  PlainTensor to = given.out ? read_plain_tensor(given.out, "out") : PlainTensor{};
  PlainTensor from = read_plain_tensor(given.tensor, "tensor");
  out = std::move(to.tensor);
  tensor = std::move(from.tensor);
  const bool out_symmetric = out.operand().lease != nullptr;
  const bool symmetric = tensor.operand().lease != nullptr;
  // An empty tensor has no address by which to tell.
  const bool empty = tensor.nbytes() == 0 || (given.splits && out.nbytes() == 0);
  if (!traced && !symmetric && !out_symmetric && !empty) {
    throw Error(ErrorKind::invalid_argument,
                given.out ? "neither out nor tensor is" : "tensor is not",
                " in this rank's symmetric memory; allocate with symmem.empty()");
  }
  const bool on_gpu = to.on_gpu || from.on_gpu;
  if (on_gpu && ((out_symmetric && !to.on_gpu) || (symmetric && !from.on_gpu))) {
    throw Error(ErrorKind::invalid_argument, "out and tensor are on different devices");
  }
  return on_gpu;
}

/// For operands that could not be read. Without early checks, a refusal must take the way on which
/// the peers are waiting.
bool seem_on_gpu(const Arguments& given, const engine::Tensor& out, const engine::Tensor& tensor) {
  const std::shared_ptr<const Gpu> gpu = DeviceHeap::running_gpu();
  if (!gpu) return false;
  for (const engine::Tensor* read : {&out, &tensor}) {
    if (read->lease()) return &read->lease().heap() == gpu->heap;
  }
  return std::ranges::any_of(std::array{given.out, given.tensor}, [&](py::handle each) {
    return each && is_tensor(each) && gpu->has(each);
  });
}

void run_on_gpu(engine::Operation& operation, const GroupOwner& owner, const Arguments& given,
                Seconds timeout) {
  const std::shared_ptr<const Gpu> gpu = DeviceHeap::running_gpu();
  PythonCaller caller(timeout);
  if (!gpu) {
    if (!operation.problem && (given.splits || operation.outputs.front().nbytes() != 0))
      operation.problem.emplace(ErrorKind::usage,
                                "symmem is not running on CUDA; call symmem.init(\"cuda\")");
    const engine::CheckedArguments arguments(operation, *owner.group, caller);
    Collective(*owner.group, arguments.signature(), caller).round();
    return;
  }
  if (!operation.problem) {
    operation.problem = problem_in([&] {
      gpu->check_device(given.out ? given.out : given.tensor, operation.outputs.front(),
                        given.out ? "out" : "tensor");
      if (given.out) gpu->check_device(given.tensor, operation.inputs.front(), "tensor");
      if (given.splits) gpu->check_device(given.splits, *operation.splits, "splits");
    });
  }
  engine::gpu::run(operation, gpu->setting(owner, caller));
}

/// Reads all_to_all_v's splits, and makes its result. Splits on a GPU put the call there, since its
/// other tensors may be empty.
py::object read_splits(py::handle given, const Group& group, bool& on_gpu, engine::Tensor& splits,
                       engine::Operation& operation) {
  static const Dtype& int64 = *find_dtype("int64");
  PlainTensor read = read_plain_tensor(given, "splits");
  splits = std::move(read.tensor);
  if (read.on_gpu && !on_gpu &&
      operation.outputs.front().nbytes() + operation.inputs.front().nbytes() != 0) {
    throw Error(ErrorKind::invalid_argument,
                "splits is on a GPU, but out and tensor are on the CPU");
  }
  on_gpu = on_gpu || read.on_gpu;
  Result received(int64, group.size(), on_gpu ? given : nullptr);
  operation.received = reinterpret_cast<std::int64_t*>(received.data);
  return std::move(received.tensor);
}

/// Returns None, or all_to_all_v's result.
py::object run_collective(engine::Operation::Kind kind, const GroupOwner& owner,
                          const Arguments& given, Timeout timeout) {
  const bool traced = timeout == kTraced;
  const bool of_ops = traced || !timeout;
  engine::Tensor out;
  engine::Tensor tensor;
  engine::Tensor splits;
  py::object result = py::none();
  engine::Operation operation{.kind = kind, .splits = given.splits ? &splits : nullptr};
  if (given.tensor) operation.outputs = {given.out ? &out : &tensor, 1};
  if (given.out) operation.inputs = {&tensor, 1};
  bool on_gpu = false;
  operation.problem = problem_in([&] {
    if (of_ops) {
      on_gpu = read_ops_operands(given, traced, out, tensor);
    } else if (given.tensor) {
      if (given.out) out = read_cpu_tensor(given.out, "out");
      tensor = read_cpu_tensor(given.tensor, "tensor");
    }
    if (given.op) operation.reduction = read_reduction(given.op, /*bitwise=*/!of_ops);
    if (given.root) operation.root = to_integer(given.root, "root");
    if (given.splits) result = read_splits(given.splits, *owner.group, on_gpu, splits, operation);
  });

  // Before the call, since one that fails may have written too.
  const bool only_read =
      kind == engine::Operation::Kind::broadcast && operation.root == owner.group->rank();
  if (of_ops && !operation.problem && !only_read)
    bump_version(given.out ? given.out : given.tensor);

  const auto ops_timeout = [&] {
    const Lease& lease = tensor.lease() ? tensor.lease() : out.lease();
    return lease ? timeout_of(lease.heap()) : default_timeout();
  };
  if (on_gpu || (operation.problem && of_ops && seem_on_gpu(given, out, tensor))) {
    run_on_gpu(operation, owner, given, ops_timeout());
  } else {
    PythonCaller caller(of_ops ? ops_timeout() : Seconds(timeout.value_or(0)));
    engine::OneHost transport;
    engine::run({&operation, 1}, *owner.group, transport, caller);
  }
  return result;
}

/// `given` is the operands, any op or root, and a `group` argument. False, having done nothing,
/// unless the call is plain.
template <engine::Operation::Kind kKind>
bool run_if_plain(Objects given) {
  using enum capi::Kind;
  constexpr std::size_t kOperands = kKind == all_reduce || kKind == broadcast ? 1 : 2;
  constexpr bool kReduces = kKind == all_reduce || kKind == reduce_scatter;
  constexpr std::size_t kOptions = kReduces || kKind == broadcast ? 1 : 0;
  if (given.size() != kOperands + kOptions + 1 || !is_plain(given.first(kOperands))) return false;
  const py::object group = resolve_group(given.back());
  run_collective(kKind, group.cast<const GroupOwner&>(),
                 {.out = kOperands == 2 ? given[0] : nullptr,
                  .tensor = given[kOperands - 1],
                  .op = kReduces ? given[kOperands] : nullptr,
                  .root = kKind == broadcast ? given[kOperands] : nullptr},
                 std::nullopt);
  return true;
}

/// The same for all_to_all_v, but it returns None or the result.
py::object all_to_all_v_if_plain(Objects given) {
  if (given.size() != 4 || !is_plain(given.first(2)) || !is_exactly_tensor(given[2]))
    return py::none();
  const py::object group = resolve_group(given[3]);
  return run_collective(engine::Operation::Kind::all_to_all_v, group.cast<const GroupOwner&>(),
                        {.out = given[0], .tensor = given[1], .splits = given[2]}, std::nullopt);
}

}  // namespace

void bind_collectives(py::module_& module) {
  using enum capi::Kind;
  using py::handle;
  py::module_ submodule = module.def_submodule("collectives");
  submodule.attr("TRACED") = kTraced;
  define_fast<run_if_plain<all_reduce>>(submodule, "all_reduce_if_plain");
  define_fast<run_if_plain<broadcast>>(submodule, "broadcast_if_plain");
  define_fast<run_if_plain<all_gather>>(submodule, "all_gather_if_plain");
  define_fast<run_if_plain<reduce_scatter>>(submodule, "reduce_scatter_if_plain");
  define_fast<run_if_plain<all_to_all>>(submodule, "all_to_all_if_plain");
  define_fast<all_to_all_v_if_plain>(submodule, "all_to_all_v_if_plain");
  submodule
      .def("all_to_all_v",
           [](const GroupOwner& group, handle out, handle tensor, handle splits, Timeout timeout) {
             return run_collective(all_to_all_v, group,
                                   {.out = out, .tensor = tensor, .splits = splits}, timeout);
           })
      .def("barrier", [](const GroupOwner& group,
                         double timeout) { run_collective(barrier, group, {}, timeout); })
      .def("all_reduce",
           [](const GroupOwner& group, handle tensor, handle op, Timeout timeout) {
             run_collective(all_reduce, group, {.tensor = tensor, .op = op}, timeout);
           })
      .def("reduce",
           [](const GroupOwner& group, handle tensor, handle op, handle root, Timeout timeout) {
             run_collective(reduce, group, {.tensor = tensor, .op = op, .root = root}, timeout);
           })
      .def("broadcast",
           [](const GroupOwner& group, handle tensor, handle root, Timeout timeout) {
             run_collective(broadcast, group, {.tensor = tensor, .root = root}, timeout);
           })
      .def("all_gather",
           [](const GroupOwner& group, handle out, handle tensor, Timeout timeout) {
             run_collective(all_gather, group, {.out = out, .tensor = tensor}, timeout);
           })
      .def("reduce_scatter",
           [](const GroupOwner& group, handle out, handle tensor, handle op, Timeout timeout) {
             run_collective(reduce_scatter, group, {.out = out, .tensor = tensor, .op = op},
                            timeout);
           })
      .def("all_to_all", [](const GroupOwner& group, handle out, handle tensor, Timeout timeout) {
        run_collective(all_to_all, group, {.out = out, .tensor = tensor}, timeout);
      });
}

}  // namespace symmem::bindings

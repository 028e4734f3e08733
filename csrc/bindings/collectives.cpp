// The engine's collectives on a Group, for symmem.ops and for the kernels of install().
//
// With a timeout, a function takes any CPU tensor. With None it serves symmem.ops: an operand must
// be symmetric and all contiguous, the heap's timeout applies, and for operands on a GPU it returns
// False after the checks, having done nothing.
#include <pybind11/stl.h>

#include "bindings/caller.hpp"
#include "bindings/groups.hpp"
#include "bindings/heaps.hpp"
#include "bindings/operands.hpp"
#include "engine/operation.hpp"

namespace symmem::bindings {
namespace {

using Timeout = std::optional<double>;

/// Each is null if the collective has no such argument. Without `out`, it works in place.
struct Arguments {
  py::handle out{};
  py::handle tensor{};
  py::handle op{};
  py::handle root{};
};

/// Applies the rules of symmem.ops to the operands, and says whether they are on a GPU.
bool read_ops_operands(const Arguments& given, engine::Tensor& out, engine::Tensor& tensor) {
  PlainTensor to = given.out ? read_plain_tensor(given.out, "out") : PlainTensor{};
  PlainTensor from = read_plain_tensor(given.tensor, "tensor");
  out = std::move(to.tensor);
  tensor = std::move(from.tensor);
  const bool out_symmetric = out.operand().lease != nullptr;
  const bool symmetric = tensor.operand().lease != nullptr;
  if (!symmetric && !out_symmetric && tensor.nbytes() != 0) {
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

bool run_collective(engine::Operation::Kind kind, const GroupOwner& owner, const Arguments& given,
                    Timeout timeout) {
  engine::Tensor out;
  engine::Tensor tensor;
  engine::Operation operation{.kind = kind};
  if (given.tensor) operation.outputs = {given.out ? &out : &tensor, 1};
  if (given.out) operation.inputs = {&tensor, 1};
  bool on_gpu = false;
  operation.problem = problem_in([&] {
    if (!timeout) {
      on_gpu = read_ops_operands(given, out, tensor);
    } else if (given.tensor) {
      if (given.out) out = read_cpu_tensor(given.out, "out");
      tensor = read_cpu_tensor(given.tensor, "tensor");
    }
    if (given.op) operation.reduction = read_reduction(given.op, /*bitwise=*/timeout.has_value());
    if (given.root) operation.root = to_integer(given.root, "root");
  });

  const auto ops_timeout = [&] {
    const Lease& lease = tensor.lease() ? tensor.lease() : out.lease();
    return lease ? timeout_of(lease.heap()) : default_timeout();
  };
  PythonCaller caller(timeout ? Seconds(*timeout) : ops_timeout());
  if (on_gpu) {
    engine::check(operation, *owner.group, caller);
    return false;
  }
  engine::OneHost transport;
  engine::run({&operation, 1}, *owner.group, transport, caller);
  return true;
}

}  // namespace

void bind_collectives(py::module_& module) {
  using enum engine::Operation::Kind;
  using py::handle;
  module.def_submodule("collectives")
      .def("barrier", [](const GroupOwner& group,
                         double timeout) { run_collective(barrier, group, {}, timeout); })
      .def("all_reduce",
           [](const GroupOwner& group, handle tensor, handle op, Timeout timeout) {
             return run_collective(all_reduce, group, {.tensor = tensor, .op = op}, timeout);
           })
      .def("reduce",
           [](const GroupOwner& group, handle tensor, handle op, handle root, Timeout timeout) {
             return run_collective(reduce, group, {.tensor = tensor, .op = op, .root = root},
                                   timeout);
           })
      .def("broadcast",
           [](const GroupOwner& group, handle tensor, handle root, Timeout timeout) {
             return run_collective(broadcast, group, {.tensor = tensor, .root = root}, timeout);
           })
      .def("all_gather",
           [](const GroupOwner& group, handle out, handle tensor, Timeout timeout) {
             return run_collective(all_gather, group, {.out = out, .tensor = tensor}, timeout);
           })
      .def("reduce_scatter",
           [](const GroupOwner& group, handle out, handle tensor, handle op, Timeout timeout) {
             return run_collective(reduce_scatter, group, {.out = out, .tensor = tensor, .op = op},
                                   timeout);
           })
      .def("all_to_all", [](const GroupOwner& group, handle out, handle tensor, Timeout timeout) {
        return run_collective(all_to_all, group, {.out = out, .tensor = tensor}, timeout);
      });
}

}  // namespace symmem::bindings

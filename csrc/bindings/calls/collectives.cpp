// The collectives of the table on a Group, for symmem.ops and for the kernels of install().
#include <pybind11/stl.h>

#include "bindings/gpu/gpu.hpp"
#include "bindings/movers/mover.hpp"
#include "bindings/python/eager.hpp"

namespace symmem::bindings {
namespace {

using capi::CollectiveSpec;
using capi::Form;

/// What a caller demands of the operands.
enum class OperandRules : std::uint8_t {
  ops,             ///< They are contiguous, and at least one is symmetric.
  traced,          ///< They are contiguous.
  any_cpu_tensor,  ///< Any layout and reduction will do, and autograd is not told.
};

/// The values of a call's parameters. A member is null if the collective has no such parameter.
struct Parameters {
  py::handle out, tensor, splits, root, op;
};

/// Calls `visit` with the name and the member of each of a collective's parameters, in their order.
template <class Visit>
void for_each_parameter(const CollectiveSpec& spec, const Visit& visit) {
  if (spec.inputs != Form::none) visit("out", &Parameters::out);
  if (spec.outputs != Form::none) visit("tensor", &Parameters::tensor);
  if (spec.inputs == Form::counted) visit("splits", &Parameters::splits);
  if (spec.rooted()) visit("root", &Parameters::root);
  if (spec.reduces()) visit("op", &Parameters::op);
}

/// `TABLE`, as Python sees it. The reference is never dropped.
py::handle specs_by_key;

const CollectiveSpec& spec_named(py::handle key) {
  PyObject* const row = PyDict_GetItem(specs_by_key.ptr(), key.ptr());
  if (const auto* spec = row ? instance_of<CollectiveSpec>(row) : nullptr) return *spec;
  throw Error(ErrorKind::invalid_argument, "no collective is called ", to_string(py::repr(key)));
}

Parameters arguments_of(const CollectiveSpec& spec, Objects values) {
  Parameters given;
  for_each_parameter(spec, [&](const char* name, py::handle Parameters::* member) {
    if (values.empty()) throw Error(ErrorKind::wrong_type, name, " is missing");
    given.*member = values.front();
    values = values.subspan(1);
  });
  return given;
}

/// The tensors of one call, and the mover of the device that they are on.
struct Operands {
  /// Reads the tensors by the rules of symmem.ops.
  void read(const Parameters& given, bool must_be_symmetric) {
    if (given.out) out = read_plain_tensor(given.out, "out");
    tensor = read_plain_tensor(given.tensor, "tensor");
    const auto symmetric = [](const PlainTensor& each) {
      return each.tensor.operand().lease != nullptr;
    };
    // An empty tensor has no address by which to tell.
    const bool empty = tensor.tensor.nbytes() == 0 || (given.splits && out.tensor.nbytes() == 0);
    if (must_be_symmetric && !symmetric(tensor) && !symmetric(out) && !empty) {
      throw Error(ErrorKind::invalid_argument,
                  given.out ? "neither out nor tensor is" : "tensor is not",
                  " in this rank's symmetric memory; allocate with symmem.empty()");
    }
    const MoverRef& chosen = given.out && tensor.mover == host_mover() ? out.mover : tensor.mover;
    if ((symmetric(out) && out.mover != chosen) || (symmetric(tensor) && tensor.mover != chosen))
      throw Error(ErrorKind::invalid_argument, "out and tensor are on different devices");
    mover = chosen;
    if (given.splits) read_splits(given.splits);
    if (given.out) mover->check_operand(given.out, out, "out");
    mover->check_operand(given.tensor, tensor, "tensor");
    if (given.splits) mover->check_operand(given.splits, splits, "splits");
  }

  /// Splits on a device put the call there, since its other tensors may be empty.
  void read_splits(py::handle given) {
    splits = read_plain_tensor(given, "splits");
    if (mover != host_mover() || splits.mover == mover) return;
    if (out.tensor.nbytes() + tensor.tensor.nbytes() != 0) {
      throw Error(ErrorKind::invalid_argument,
                  "splits is on a GPU, but out and tensor are on the CPU");
    }
    mover = splits.mover;
  }

  /// Picks the device for faulty operands, since a refusal must go where the peers are waiting.
  void guess_mover(const Parameters& given) {
    const std::shared_ptr<const Gpu> gpu = DeviceHeap::running_gpu();
    if (mover != host_mover() || !gpu) return;
    const auto has = [&](py::handle each) { return each && is_tensor(each) && gpu->has(each); };
    if (const Lease& lease = out.tensor.lease() ? out.tensor.lease() : tensor.tensor.lease()) {
      mover = DeviceHeap::of(lease).mover;
    } else if (has(given.out) || has(given.tensor)) {
      mover = gpu;
    }
  }

  [[nodiscard]] Seconds configured_timeout() const {
    const Lease& lease = tensor.tensor.lease() ? tensor.tensor.lease() : out.tensor.lease();
    return lease ? timeout_of(lease.heap()) : default_timeout();
  }

  PlainTensor out, tensor, splits;
  MoverRef mover = host_mover();
};

/// Returns the rows that were received if the collective has splits, and otherwise None.
py::object run_collective(const CollectiveSpec& spec, const GroupOwner& owner, Objects values,
                          OperandRules rules, std::optional<double> timeout) {
  static const Dtype& int64 = *find_dtype("int64");
  const Parameters given = arguments_of(spec, values);
  const bool as_in_ops = given.tensor && rules != OperandRules::any_cpu_tensor;
  Operands operands;
  py::object result = py::none();
  engine::Operation operation{.kind = spec.kind,
                              .splits = given.splits ? &operands.splits.tensor : nullptr};
  if (given.tensor) operation.outputs = {&(given.out ? operands.out : operands.tensor).tensor, 1};
  if (given.out) operation.inputs = {&operands.tensor.tensor, 1};
  operation.problem = problem_in([&] {
    if (as_in_ops) {
      operands.read(given, rules == OperandRules::ops);
    } else {
      if (given.out) operands.out.tensor = read_cpu_tensor(given.out, "out");
      if (given.tensor) operands.tensor.tensor = read_cpu_tensor(given.tensor, "tensor");
      if (given.splits) operands.read_splits(given.splits);
    }
    if (given.op) operation.reduction = read_reduction(given.op, /*bitwise=*/!as_in_ops);
    if (given.root) operation.root = to_integer(given.root, "root");
    if (!given.splits) return;
    ResultTensor received = operands.mover->make_result(int64, owner.group->size(), given.splits);
    operation.received = reinterpret_cast<std::int64_t*>(received.data);
    result = std::move(received.tensor);
  });

  if (as_in_ops && operation.problem) operands.guess_mover(given);
  // This comes before the call, since one that fails may have written too.
  if (as_in_ops && !operation.problem && spec.writes(owner.group->rank(), operation.root))
    bump_version(given.out ? given.out : given.tensor);
  operands.mover->collective(operation, owner,
                             timeout ? Seconds(*timeout) : operands.configured_timeout());
  return result;
}

/// The values of `grad`. The reference is never dropped.
py::handle known_grads;

// The next two functions are given a collective's key, a `group` argument, `grad` and then its own
// arguments.

bool is_plain_collective(Objects given) {
  if (given.size() <= 3) return false;
  const Parameters own = arguments_of(spec_named(given[0]), given.subspan(3));
  return (given[2] == Py_None ||
          (PyUnicode_Check(given[2]) && known_grads.contains(py::handle(given[2])))) &&
         is_plain(given.subspan(3, own.out ? 2 : 1)) &&
         (!own.splits || is_exactly_tensor(own.splits));
}

py::object run_in_ops(Objects given) {
  if (given.size() < 3) throw Error(ErrorKind::wrong_type, "expected at least 3 arguments");
  const py::object group = resolve_group(given[1]);
  const auto* owner = instance_of<GroupOwner>(group);
  if (!owner) throw Error(ErrorKind::wrong_type, "the group did not resolve to a _C.Group");
  return run_collective(spec_named(given[0]), *owner, given.subspan(3), OperandRules::ops,
                        std::nullopt);
}

void bind_table(const py::module_& module) {
  py::enum_<Form>(module, "Form")
      .value("NONE", Form::none)
      .value("ONE", Form::one)
      .value("PIECES", Form::pieces)
      .value("ROWS", Form::rows)
      .value("COUNTED", Form::counted)
      .value("LIST", Form::list);
  py::class_<CollectiveSpec>(module, "CollectiveSpec")
      .def_readonly("name", &CollectiveSpec::name)
      .def_readonly("outputs", &CollectiveSpec::outputs)
      .def_readonly("inputs", &CollectiveSpec::inputs)
      .def_property_readonly("in_ops", &CollectiveSpec::in_ops)
      .def_property_readonly("in_place", &CollectiveSpec::in_place)
      .def_property_readonly("replicates", &CollectiveSpec::replicates)
      .def_property_readonly(
          "only_the_root_gives",
          [](const CollectiveSpec& of) { return of.flow == capi::Flow::from_root; })
      .def_property_readonly(
          "c10d", [](const CollectiveSpec& of) { return to_str(of.c10d).attr("split")(); })
      .def_property_readonly(
          "parameters",
          [](const CollectiveSpec& of) {
            py::list names;
            for_each_parameter(of, [&](const char* name, auto /*member*/) { names.append(name); });
            return names;
          })
      .def("sources", &CollectiveSpec::sources);
  specs_by_key = py::dict().release();
  // The keys are interned, as Python's literals are, so that a lookup compares no text.
  for (const CollectiveSpec& spec : capi::kCollectives)
    specs_by_key[steal(PyUnicode_InternFromString(std::string(spec.key).c_str()))] = spec;
  module.attr("TABLE") = specs_by_key;
}

}  // namespace

void bind_collectives(py::module_& parent) {
  py::module_ module = parent.def_submodule("collectives");
  bind_table(module);
  known_grads = py::make_tuple(py::none(), "sum", "replicated").release();
  module.attr("GRADS") = known_grads;
  py::enum_<OperandRules>(module, "OperandRules")
      .value("OPS", OperandRules::ops)
      .value("TRACED", OperandRules::traced)
      .value("ANY_CPU_TENSOR", OperandRules::any_cpu_tensor);
  define_fast<run_in_ops, is_plain_collective>(module, "run_in_ops");
  module.def(
      "run",
      [](py::handle key, const GroupOwner& group, const py::tuple& arguments, OperandRules rules,
         std::optional<double> timeout) {
        return run_collective(spec_named(key), group,
                              {PySequence_Fast_ITEMS(arguments.ptr()), arguments.size()}, rules,
                              timeout);
      },
      py::arg("key"), py::arg("group"), py::arg("arguments"), py::arg("rules"),
      py::arg("timeout") = py::none());
}

}  // namespace symmem::bindings

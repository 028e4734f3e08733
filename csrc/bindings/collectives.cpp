// The CPU collectives, for symmem.ops and for the process-group backend.
//
// With a timeout, a function serves the backend, and takes any CPU tensor. With None it serves
// symmem.ops: an operand must be symmetric and all contiguous, the heap's timeout applies, and for
// operands on a GPU it returns False after the checks, having done nothing.
#include "collectives/collectives.hpp"

#include <pybind11/stl.h>

#include <bit>

#include "bindings/caller.hpp"
#include "bindings/errors.hpp"
#include "bindings/groups.hpp"
#include "bindings/heaps.hpp"
#include "bindings/operands.hpp"

namespace symmem::bindings {
namespace {

using Timeout = std::optional<double>;

constexpr std::array kReductions{"sum", "avg", "prod", "min", "max", "band", "bor", "bxor"};
constexpr std::size_t kPublicReductions = 5;

std::optional<collectives::Scalar> scalar_of(const Dtype& dtype, collectives::Reduction reduction) {
  using enum collectives::Scalar;
  using Type = dlpack::DataType;
  if (!dtype.exact) return std::nullopt;
  const auto of_size = [](std::size_t itemsize, std::array<collectives::Scalar, 4> by_size) {
    return by_size.at(static_cast<std::size_t>(std::countr_zero(itemsize)));
  };
  switch (dtype.dlpack.code) {
    case Type::kInt:
      return of_size(dtype.itemsize, {i8, i16, i32, i64});
    case Type::kUnsigned:
    case Type::kBool:
      return of_size(dtype.itemsize, {u8, u16, u32, u64});
    case Type::kFloat:
      return of_size(dtype.itemsize, {f16, f16, f32, f64});
    case Type::kBfloat:
      return bf16;
    case Type::kComplex:
      if (reduction > collectives::Reduction::avg) return std::nullopt;
      return of_size(dtype.itemsize / 2, {f16, f16, f32, f64});
    default:
      return std::nullopt;
  }
}

/// Reads and checks the arguments of one collective, and then runs it.
class Arguments {
 public:
  Arguments(const GroupOwner& owner, std::string_view name, Timeout timeout)
      : operands(timeout.has_value()),
        signature{.name = name},
        group_(owner.group),
        timeout_(timeout) {}

  [[nodiscard]] std::size_t ranks() const noexcept {
    return static_cast<std::size_t>(group_->size());
  }

  /// Runs `read`, which checks the arguments; if it fails here, all ranks raise.
  template <class Read>
  void check(const Read& read) {
    std::optional<Error> refusal;
    try {
      read();
      return;
    } catch (const Error& error) {
      refusal = error;
    } catch (const py::error_already_set& raised) {
      if (!raised.matches(PyExc_Exception)) throw;
      refusal.emplace(ErrorKind::invalid_argument, to_string(py::str(raised.value())));
    }
    PythonCaller caller(effective_timeout());
    Collective(*group_, signature, caller).refuse(*refusal);
  }

  /// Notes the operands, of which `out` may be `tensor` itself.
  void take(const TensorOperand& out, const TensorOperand& tensor) {
    signature.nbytes = tensor.nbytes;
    signature.dtype = tensor.dtype->name;
    if (out.dtype != tensor.dtype) {
      throw Error(ErrorKind::invalid_argument, "out is ", out.dtype->name, ", but tensor is ",
                  tensor.dtype->name);
    }
    if (timeout_) return;
    const Lease& lease = tensor.lease ? tensor.lease : out.lease;
    if (!lease && tensor.nbytes != 0) {
      throw Error(ErrorKind::invalid_argument,
                  &out == &tensor ? "tensor is not" : "neither out nor tensor is",
                  " in this rank's symmetric memory; allocate with symmem.empty()");
    }
    on_gpu_ = out.on_gpu || tensor.on_gpu;
    if (on_gpu_ && ((out.lease && !out.on_gpu) || (tensor.lease && !tensor.on_gpu))) {
      throw Error(ErrorKind::invalid_argument, "out and tensor are on different devices");
    }
    if (lease) heap_timeout_ = timeout_of(lease.heap());
  }

  /// Notes `out` and `tensor`, of which `whole` must be `ranks()` times `piece`.
  void take_pieces(const TensorOperand& out, TensorOperand& tensor, const TensorOperand& whole,
                   const TensorOperand& piece) {
    take(out, tensor);
    if (whole.nbytes != piece.nbytes * ranks()) {
      throw Error(ErrorKind::invalid_argument, &whole == &out ? "out" : "tensor", " has ",
                  whole.nbytes / whole.dtype->itemsize, " elements, but ", ranks(), " ranks with ",
                  piece.nbytes / piece.dtype->itemsize, " each make ",
                  piece.nbytes / piece.dtype->itemsize * ranks());
    }
    const bool in_place =
        piece.data == whole.data + (static_cast<std::size_t>(group_->rank()) * piece.nbytes);
    if (!in_place && !on_gpu_) operands.keep_apart(tensor, out);
  }

  collectives::Reducer reducer(py::handle op, const Dtype& dtype) {
    const auto reduction = reduction_named(op);
    signature.mode = kReductions.at(static_cast<std::size_t>(reduction));
    auto effective = reduction;
    if (dtype.dlpack.code == dlpack::DataType::kBool && reduction == collectives::Reduction::sum) {
      effective = collectives::Reduction::max;  // A bool must stay 0 or 1.
    }
    const std::optional<collectives::Scalar> scalar = scalar_of(dtype, reduction);
    const bool mean_of_bools =
        dtype.dlpack.code == dlpack::DataType::kBool && reduction == collectives::Reduction::avg;
    if (const collectives::Reducer found =
            scalar && !mean_of_bools ? collectives::find_reducer(*scalar, effective) : nullptr)
      return found;
    throw Error(ErrorKind::invalid_argument, "op \"", signature.mode, "\" cannot reduce ",
                dtype.name);
  }

  std::size_t root(py::handle value) {
    const std::int64_t number = to_integer(value, "root");
    if (number < 0 || number >= group_->size()) {
      throw Error(ErrorKind::invalid_argument, "root is ", number,
                  ", but the group has ranks 0 to ", ranks() - 1);
    }
    signature.root = static_cast<int>(number);
    return static_cast<std::size_t>(number);
  }

  /// Runs the collective, unless it is for a GPU, and says which.
  template <class Operation>
  bool run(const Operation& operation) {
    if (on_gpu_) return false;
    {
      PythonCaller caller(effective_timeout());
      operation(collectives::Invocation{*group_, signature, caller});
    }
    operands.write_back();
    return true;
  }

  Operands operands;
  Signature signature;

 private:
  [[nodiscard]] Seconds effective_timeout() const {
    if (timeout_) return Seconds(*timeout_);
    if (heap_timeout_) return *heap_timeout_;
    return default_timeout();
  }

  [[nodiscard]] collectives::Reduction reduction_named(py::handle op) const {
    if (!PyUnicode_Check(op.ptr())) {
      throw Error(ErrorKind::wrong_type, "op must be a string such as \"sum\", not ",
                  Py_TYPE(op.ptr())->tp_name);
    }
    const std::size_t known = timeout_ ? kReductions.size() : kPublicReductions;
    for (const bool as_typed : {true, false}) {
      const py::object name =
          as_typed ? py::reinterpret_borrow<py::object>(op) : op.attr("strip")().attr("lower")();
      for (std::size_t index = 0; index < known; ++index) {
        if (PyUnicode_CompareWithASCIIString(name.ptr(), kReductions.at(index)) == 0) {
          return static_cast<collectives::Reduction>(index);
        }
      }
    }
    throw Error(ErrorKind::invalid_argument, "op is ", to_string(py::repr(op)),
                "; expected sum, avg, prod, min or max");
  }

  const std::shared_ptr<Group>& group_;
  const Timeout timeout_;
  std::optional<Seconds> heap_timeout_;
  bool on_gpu_ = false;
};

void barrier(const GroupOwner& owner, double timeout) {
  PythonCaller caller{Seconds(timeout)};
  Collective(*owner.group, {.name = "barrier"}, caller).round();
}

/// With a null `root`, an all_reduce.
bool reduce(const GroupOwner& owner, py::handle tensor, py::handle op, py::handle root,
            Timeout timeout) {
  Arguments arguments(owner, root ? "reduce" : "all_reduce", timeout);
  TensorOperand data;
  collectives::Reducer reducer = nullptr;
  arguments.check([&] {
    data = arguments.operands.output(tensor, "tensor");
    arguments.take(data, data);
    reducer = arguments.reducer(op, *data.dtype);
    if (root) arguments.root(root);
  });
  return arguments.run(
      [&](const auto& invocation) { collectives::all_reduce(invocation, data, reducer); });
}

bool broadcast(const GroupOwner& owner, py::handle tensor, py::handle root, Timeout timeout) {
  Arguments arguments(owner, "broadcast", timeout);
  TensorOperand data;
  std::size_t source = 0;
  arguments.check([&] {
    source = arguments.root(root);
    const bool sending = arguments.signature.root == owner.group->rank();
    data = sending ? arguments.operands.input(tensor, "tensor")
                   : arguments.operands.output(tensor, "tensor");
    arguments.take(data, data);
  });
  return arguments.run(
      [&](const auto& invocation) { collectives::broadcast(invocation, data, source); });
}

bool all_gather(const GroupOwner& owner, py::handle out, py::handle tensor, Timeout timeout) {
  Arguments arguments(owner, "all_gather", timeout);
  TensorOperand to;
  TensorOperand from;
  arguments.check([&] {
    to = arguments.operands.output(out, "out");
    from = arguments.operands.input(tensor, "tensor");
    arguments.take_pieces(to, from, /*whole=*/to, /*piece=*/from);
  });
  return arguments.run(
      [&](const auto& invocation) { collectives::all_gather(invocation, to, from); });
}

bool reduce_scatter(const GroupOwner& owner, py::handle out, py::handle tensor, py::handle op,
                    Timeout timeout) {
  Arguments arguments(owner, "reduce_scatter", timeout);
  TensorOperand to;
  TensorOperand from;
  collectives::Reducer reducer = nullptr;
  arguments.check([&] {
    to = arguments.operands.output(out, "out");
    from = arguments.operands.input(tensor, "tensor");
    arguments.take_pieces(to, from, /*whole=*/from, /*piece=*/to);
    reducer = arguments.reducer(op, *from.dtype);
  });
  return arguments.run(
      [&](const auto& invocation) { collectives::reduce_scatter(invocation, to, from, reducer); });
}

bool all_to_all(const GroupOwner& owner, py::handle out, py::handle tensor, Timeout timeout) {
  Arguments arguments(owner, "all_to_all", timeout);
  TensorOperand to;
  TensorOperand from;
  arguments.check([&] {
    to = arguments.operands.output(out, "out");
    from = arguments.operands.input(tensor, "tensor");
    arguments.take(to, from);
    const std::size_t elements = from.nbytes / from.dtype->itemsize;
    if (to.nbytes != from.nbytes || elements % arguments.ranks() != 0) {
      throw Error(ErrorKind::invalid_argument, "out and tensor have ",
                  to.nbytes / to.dtype->itemsize, " and ", elements,
                  " elements; they need the same number, a multiple of the ", arguments.ranks(),
                  " ranks");
    }
    if (!from.on_gpu) arguments.operands.keep_apart(from, to);
  });
  return arguments.run(
      [&](const auto& invocation) { collectives::all_to_all(invocation, to, from); });
}

void alltoallv(const GroupOwner& owner, std::string_view name, const std::vector<py::object>& sends,
               const std::vector<py::object>& receives, double timeout) {
  Arguments arguments(owner, name, timeout);
  std::vector<collectives::Operand> to(arguments.ranks());
  std::vector<collectives::Operand> from(arguments.ranks());
  arguments.check([&] {
    if (sends.size() != arguments.ranks() || receives.size() != arguments.ranks()) {
      throw Error(ErrorKind::invalid_argument, "each list needs one tensor for each of the ",
                  arguments.ranks(), " ranks");
    }
    for (std::size_t rank = 0; rank < arguments.ranks(); ++rank) {
      if (!receives[rank].is_none())
        to[rank] = arguments.operands.output(receives[rank], "each output").plain();
    }
    for (std::size_t rank = 0; rank < arguments.ranks(); ++rank) {
      if (sends[rank].is_none()) continue;
      TensorOperand input = arguments.operands.input(sends[rank], "each input");
      const collectives::Operand& own = to[static_cast<std::size_t>(owner.group->rank())];
      for (const collectives::Operand& output : to) {
        // An in-place all_gather sends the output's own piece. Writing that piece onto itself
        // changes nothing, so it needs no copy.
        const bool unchanged = &output == &own && input.data == own.data &&
                               sends[rank].is(sends[static_cast<std::size_t>(owner.group->rank())]);
        if (!unchanged) arguments.operands.keep_apart(input, output);
      }
      from[rank] = std::move(input).plain();
    }
  });
  arguments.run([&](const auto& invocation) { collectives::alltoallv(invocation, to, from); });
}

}  // namespace

void bind_collectives(py::module_& module) {
  module.def_submodule("collectives")
      .def("barrier", barrier)
      .def("all_reduce", [](const GroupOwner& owner, py::handle tensor, py::handle op,
                            Timeout timeout) { return reduce(owner, tensor, op, {}, timeout); })
      .def("reduce", reduce)
      .def("broadcast", broadcast)
      .def("all_gather", all_gather)
      .def("reduce_scatter", reduce_scatter)
      .def("all_to_all", all_to_all)
      .def("alltoallv", alltoallv);
}

}  // namespace symmem::bindings

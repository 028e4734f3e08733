// The CPU collectives, for symmem.ops and for the process-group backend.
//
// With a timeout, a function serves the backend, and takes any CPU tensor. With None it serves
// symmem.ops: an operand must be symmetric and all contiguous, the heap's timeout applies, and for
// operands on a GPU it returns False after the checks, having done nothing.
#include "ops/collectives.hpp"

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

std::optional<ops::Scalar> scalar_of(const Dtype& dtype, ops::Reduction reduction) {
  using enum ops::Scalar;
  using Type = dlpack::DataType;
  if (!dtype.exact) return std::nullopt;
  const auto of_size = [](std::size_t itemsize, std::array<ops::Scalar, 4> by_size) {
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
      if (reduction > ops::Reduction::avg) return std::nullopt;
      return of_size(dtype.itemsize / 2, {f16, f16, f32, f64});
    default:
      return std::nullopt;
  }
}

/// One call, from its arguments to its result.
class Frame {
 public:
  Frame(const GroupOwner& owner, std::string_view name, Timeout timeout)
      : operands(timeout.has_value()), call{.name = name}, group_(owner.group), timeout_(timeout) {}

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
    PythonCaller caller(patience());
    Collective(*group_, call, caller).refuse(*refusal);
  }

  /// Notes the operands, of which `out` may be `tensor` itself.
  void take(const TensorOperand& out, const TensorOperand& tensor) {
    call.nbytes = tensor.nbytes;
    call.dtype = tensor.dtype->name;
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

  ops::Reducer reducer(py::handle op, const Dtype& dtype) {
    const auto reduction = reduction_named(op);
    call.mode = kReductions.at(static_cast<std::size_t>(reduction));
    auto effective = reduction;
    if (dtype.dlpack.code == dlpack::DataType::kBool && reduction == ops::Reduction::sum) {
      effective = ops::Reduction::max;  // A bool must stay 0 or 1.
    }
    const std::optional<ops::Scalar> scalar = scalar_of(dtype, reduction);
    const bool mean_of_bools =
        dtype.dlpack.code == dlpack::DataType::kBool && reduction == ops::Reduction::avg;
    if (const ops::Reducer found =
            scalar && !mean_of_bools ? ops::find_reducer(*scalar, effective) : nullptr)
      return found;
    throw Error(ErrorKind::invalid_argument, "op \"", call.mode, "\" cannot reduce ", dtype.name);
  }

  std::size_t root(py::handle value) {
    const std::int64_t number = to_integer(value, "root");
    if (number < 0 || number >= group_->size()) {
      throw Error(ErrorKind::invalid_argument, "root is ", number,
                  ", but the group has ranks 0 to ", ranks() - 1);
    }
    call.root = static_cast<int>(number);
    return static_cast<std::size_t>(number);
  }

  /// Runs the collective, unless it is for a GPU, and says which.
  template <class Operation>
  bool run(const Operation& operation) {
    if (on_gpu_) return false;
    {
      PythonCaller caller(patience());
      operation(ops::Invocation{group_, call, caller});
    }
    operands.write_back();
    return true;
  }

  Operands operands;
  Call call;

 private:
  [[nodiscard]] Seconds patience() const {
    if (timeout_) return Seconds(*timeout_);
    if (heap_timeout_) return *heap_timeout_;
    return Seconds(py::module_::import("symmem._heaps").attr("timeout")().cast<double>());
  }

  [[nodiscard]] ops::Reduction reduction_named(py::handle op) const {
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
          return static_cast<ops::Reduction>(index);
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
  Frame frame(owner, root ? "reduce" : "all_reduce", timeout);
  TensorOperand data;
  ops::Reducer reducer = nullptr;
  frame.check([&] {
    data = frame.operands.output(tensor, "tensor");
    frame.take(data, data);
    reducer = frame.reducer(op, *data.dtype);
    if (root) frame.root(root);
  });
  return frame.run([&](const auto& invocation) { ops::all_reduce(invocation, data, reducer); });
}

bool broadcast(const GroupOwner& owner, py::handle tensor, py::handle root, Timeout timeout) {
  Frame frame(owner, "broadcast", timeout);
  TensorOperand data;
  std::size_t source = 0;
  frame.check([&] {
    source = frame.root(root);
    const bool sending = frame.call.root == owner.group->rank();
    data =
        sending ? frame.operands.input(tensor, "tensor") : frame.operands.output(tensor, "tensor");
    frame.take(data, data);
  });
  return frame.run([&](const auto& invocation) { ops::broadcast(invocation, data, source); });
}

bool all_gather(const GroupOwner& owner, py::handle out, py::handle tensor, Timeout timeout) {
  Frame frame(owner, "all_gather", timeout);
  TensorOperand to;
  TensorOperand from;
  frame.check([&] {
    to = frame.operands.output(out, "out");
    from = frame.operands.input(tensor, "tensor");
    frame.take_pieces(to, from, /*whole=*/to, /*piece=*/from);
  });
  return frame.run([&](const auto& invocation) { ops::all_gather(invocation, to, from); });
}

bool reduce_scatter(const GroupOwner& owner, py::handle out, py::handle tensor, py::handle op,
                    Timeout timeout) {
  Frame frame(owner, "reduce_scatter", timeout);
  TensorOperand to;
  TensorOperand from;
  ops::Reducer reducer = nullptr;
  frame.check([&] {
    to = frame.operands.output(out, "out");
    from = frame.operands.input(tensor, "tensor");
    frame.take_pieces(to, from, /*whole=*/from, /*piece=*/to);
    reducer = frame.reducer(op, *from.dtype);
  });
  return frame.run(
      [&](const auto& invocation) { ops::reduce_scatter(invocation, to, from, reducer); });
}

bool all_to_all(const GroupOwner& owner, py::handle out, py::handle tensor, Timeout timeout) {
  Frame frame(owner, "all_to_all", timeout);
  TensorOperand to;
  TensorOperand from;
  frame.check([&] {
    to = frame.operands.output(out, "out");
    from = frame.operands.input(tensor, "tensor");
    frame.take(to, from);
    const std::size_t elements = from.nbytes / from.dtype->itemsize;
    if (to.nbytes != from.nbytes || elements % frame.ranks() != 0) {
      throw Error(ErrorKind::invalid_argument, "out and tensor have ",
                  to.nbytes / to.dtype->itemsize, " and ", elements,
                  " elements; they need the same number, a multiple of the ", frame.ranks(),
                  " ranks");
    }
    if (!from.on_gpu) frame.operands.keep_apart(from, to);
  });
  return frame.run([&](const auto& invocation) { ops::all_to_all(invocation, to, from); });
}

void transfer(const GroupOwner& owner, std::string_view name, const std::vector<py::object>& sends,
              const std::vector<py::object>& receives, double timeout) {
  Frame frame(owner, name, timeout);
  std::vector<ops::Operand> to(frame.ranks());
  std::vector<ops::Operand> from(frame.ranks());
  frame.check([&] {
    if (sends.size() != frame.ranks() || receives.size() != frame.ranks()) {
      throw Error(ErrorKind::invalid_argument, "each list needs one tensor for each of the ",
                  frame.ranks(), " ranks");
    }
    for (std::size_t rank = 0; rank < frame.ranks(); ++rank) {
      if (!receives[rank].is_none())
        to[rank] = frame.operands.output(receives[rank], "each output").plain();
    }
    for (std::size_t rank = 0; rank < frame.ranks(); ++rank) {
      if (sends[rank].is_none()) continue;
      TensorOperand input = frame.operands.input(sends[rank], "each input");
      const ops::Operand& own = to[static_cast<std::size_t>(owner.group->rank())];
      for (const ops::Operand& output : to) {
        // What is sent from the very place where this rank's own piece lands stays as it is.
        const bool unchanged = &output == &own && input.data == own.data &&
                               sends[rank].is(sends[static_cast<std::size_t>(owner.group->rank())]);
        if (!unchanged) frame.operands.keep_apart(input, output);
      }
      from[rank] = std::move(input).plain();
    }
  });
  frame.run([&](const auto& invocation) { ops::transfer(invocation, to, from); });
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
      .def("transfer", transfer);
}

}  // namespace symmem::bindings

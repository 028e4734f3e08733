// The "symmem" backend as torch's dispatcher calls it. It only adapts: the engine decides.
#pragma once

#include <ATen/core/ivalue.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/backend/work.hpp"

// From torch/csrc/autograd/python_variable.h, which would double the time to compile.
PyObject* THPVariable_Wrap(const at::TensorBase& var);

namespace symmem::backend {

inline py::object to_python(const at::Tensor& tensor) {
  PyObject* wrapped = THPVariable_Wrap(tensor);
  if (!wrapped) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(wrapped);
}

/// As THPVariable_Unpack, which is inline in that header. `tensor` must be one.
inline at::Tensor from_python(const py::object& tensor) {
  auto* const impl =
      reinterpret_cast<c10::TensorImpl*>(tensor.attr("_cdata").cast<std::uintptr_t>());
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

/// Where torch has renamed a method, this has the old name, to which the new one forwards.
class Backend final : public c10d::Backend {
 public:
  using Started = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Kind = capi::Kind;
  using Type = c10d::OpType;

  /// `communicator` is a Communicator of symmem/_torch/process_group. Needs the GIL.
  explicit Backend(const py::object& communicator)
      : c10d::Backend(communicator.attr("rank").cast<int>(), communicator.attr("size").cast<int>()),
        python_(communicator.inc_ref().ptr(), table->decref),
        group_(table->communicator_of(communicator.attr("native").ptr())),
        options_(c10::make_intrusive<Options>(kName)) {
    const std::chrono::duration<double> timeout(
        communicator.attr("native").attr("timeout").cast<double>());
    options_->timeout = std::chrono::round<std::chrono::milliseconds>(timeout);
    for (const py::handle rank : communicator.attr("world_ranks")) {
      options_->global_ranks_in_group.push_back(rank.cast<std::uint64_t>());
    }
  }

  Started allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    if (tensors.size() == 1 && tensors[0].is_sparse()) return allreduce_sparse(tensors, opts);
    return start(Type::ALLREDUCE, Arguments(Kind::all_reduce).on(tensors).reducing(opts.reduceOp),
                 opts);
  }

  Started allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    if (tensors.size() != 1 || !tensors[0].is_sparse()) return allreduce(tensors, opts);
    ++sequence_;
    const py::gil_scoped_acquire gil;
    const py::object work = python().attr("all_reduce_sparse")(
        to_python(tensors[0]), opts.reduceOp == c10d::ReduceOp::SUM,
        std::chrono::duration<double>(opts.timeout).count());
    const at::Tensor* const only = tensors.data();
    auto started = c10::make_intrusive<Work>(rank_, Type::_ALLREDUCE_SPARSE,
                                             table->request_of(work.ptr()), only, only);
    if (!opts.asyncOp) started->wait_for(0);
    return started;
  }

  Started allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override {
    return start(Type::ALLREDUCE_COALESCED,
                 Arguments(Kind::all_reduce).on_each(tensors).reducing(opts.reduceOp), opts);
  }

  Started reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    return start(Type::REDUCE,
                 Arguments(Kind::reduce).on(tensors).reducing(opts.reduceOp).rooted(opts.rootRank),
                 opts);
  }

  Started broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    return start(Type::BROADCAST, Arguments(Kind::broadcast).on(tensors).rooted(opts.rootRank),
                 opts);
  }

  Started allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    Arguments arguments(Kind::all_gather_list);
    return start(Type::ALLGATHER, arguments.on(arguments.unwrap(outputs), inputs), opts);
  }

  Started _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& opts) override {
    return start(Type::_ALLGATHER_BASE, Arguments(Kind::all_gather).on(output, input), opts);
  }

  /// `outputs` has a list for each rank, with a tensor for each input.
  Started allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override {
    Arguments arguments(Kind::all_gather_list);
    Lists by_input(inputs.size());
    Arguments::Tensors results;
    for (const Tensors& of_rank : outputs) {
      if (of_rank.size() != inputs.size()) {
        arguments.refuse(
            c10::str("there are ", of_rank.size(), " outputs for ", inputs.size(), " inputs"));
        break;
      }
      for (std::size_t at = 0; at < inputs.size(); ++at) {
        by_input[at].push_back(of_rank[at]);
        results.push_back(&of_rank[at]);
      }
    }
    for (std::size_t at = 0; at < inputs.size(); ++at) arguments.on(by_input[at], inputs[at]);
    return start(Type::ALLGATHER_COALESCED, arguments, opts, &results);
  }

  Started allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override {
    return start(Type::COALESCED, Arguments(Kind::all_gather).on_each(outputs, inputs), opts);
  }

  Started gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override {
    Arguments arguments(Kind::gather_list);
    return start(Type::GATHER,
                 arguments.on(arguments.unwrap(outputs), inputs).rooted(opts.rootRank), opts);
  }

  // NOLINTNEXTLINE(*-use-override): it overrides from torch 2.14.
  Started gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts) {
    const at::TensorList outputs =
        opts.rootRank == rank_ ? at::TensorList(output) : at::TensorList();
    return start(Type::GATHER, Arguments(Kind::gather).on(outputs, input).rooted(opts.rootRank),
                 opts);
  }

  Started scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override {
    Arguments arguments(Kind::scatter_list);
    return start(Type::SCATTER,
                 arguments.on(outputs, arguments.unwrap(inputs)).rooted(opts.rootRank), opts);
  }

  Started reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& opts) override {
    Arguments arguments(Kind::reduce_scatter_list);
    return start(Type::REDUCE_SCATTER,
                 arguments.on(outputs, arguments.unwrap(inputs)).reducing(opts.reduceOp), opts);
  }

  Started _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override {
    return start(Type::_REDUCE_SCATTER_BASE,
                 Arguments(Kind::reduce_scatter).on(output, input).reducing(opts.reduceOp), opts);
  }

  Started reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override {
    return start(Type::COALESCED,
                 Arguments(Kind::reduce_scatter).on_each(outputs, inputs).reducing(opts.reduceOp),
                 opts);
  }

  Started alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits,
                        const c10d::AllToAllOptions& opts) override {
    return start(
        Type::ALLTOALL_BASE,
        Arguments(Kind::all_to_all_rows).on(output, input).split(output_splits, input_splits),
        opts);
  }

  Started alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override {
    return start(Type::ALLTOALL, Arguments(Kind::all_to_all_list).on(outputs, inputs), opts);
  }

  Started barrier(const c10d::BarrierOptions& opts) override {
    return start(Type::BARRIER, Arguments(Kind::barrier).on({}), opts);
  }

  /// Every barrier names all the ranks that it misses.
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) override {
    check(table->run(group_, &Arguments(Kind::barrier).on({}).finish(opts.timeout)));
  }

  Started send(Tensors& tensors, int peer, int tag) override {
    return post(Type::SEND, tensors, &peer, tag);
  }
  Started recv(Tensors& tensors, int peer, int tag) override {
    return post(Type::RECV, tensors, &peer, tag);
  }
  Started recvAnysource(Tensors& tensors, int tag) override {
    return post(Type::RECVANYSOURCE, tensors, nullptr, tag);
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  [[nodiscard]] const std::string getBackendName() const override { return kName; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void waitForPendingWorks() override { call("flush"); }
  void shutdown() override { call("shutdown"); }
  void abort() override { call("abort"); }

  void setTimeout(std::chrono::milliseconds timeout) override {
    call("set_timeout", std::chrono::duration<double>(timeout).count());
    options_->timeout = timeout;
  }

  bool supportsTensorAlloc(c10::DeviceIndex index) override {
    const py::gil_scoped_acquire gil;
    return python().attr("can_allocate")(static_cast<int>(index)).cast<bool>();
  }

  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    const py::gil_scoped_acquire gil;
    const std::string dtype(c10::getDtypeNames(options.dtype().toScalarType()).first);
    const int index = options.device().is_cpu() ? -1 : std::max<int>(options.device().index(), 0);
    return from_python(python().attr("allocate")(size, dtype, index));
  }

  [[nodiscard]] bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override {
    const py::gil_scoped_acquire gil;
    py::list members;
    for (const int rank : ranks) members.append(rank);
    const py::object part = python().attr("split")(
        store, members, std::chrono::duration<double>(opts->timeout).count());
    if (part.is_none()) return nullptr;
    return c10::make_intrusive<Backend>(part);
  }

  /// How symmem's own calls find the set-up of this backend's group. Needs the GIL.
  [[nodiscard]] py::object membership() const { return python().attr("membership"); }

 private:
  static constexpr const char* kName = "symmem";

  [[nodiscard]] py::handle python() const noexcept { return python_.get(); }

  template <class... Given>
  void call(const char* method, const Given&... given) const {
    const py::gil_scoped_acquire gil;
    python().attr(method)(given...);
  }

  /// A request must keep its ordinary tensors' memory. The engine keeps the symmetric ones' itself.
  static capi::Callback keep(TensorRefs ordinary) {
    if (ordinary.size() == 1) {
      return {[](void* storage) noexcept {
                c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(storage));
              },
              c10::Storage(ordinary[0]->storage()).unsafeReleaseStorageImpl()};
    }
    auto storages = std::make_unique<c10::SmallVector<c10::Storage, 2>>();
    for (const at::Tensor* tensor : ordinary) storages->push_back(tensor->storage());
    return deleter_of(std::move(storages));
  }

  /// `results` are the outputs in the order in which a future gives them, if that is another.
  template <class CallOptions>
  Started start(Type type, Arguments& arguments, const CallOptions& opts,
                const Arguments::Tensors* results = nullptr) {
    const capi::Call& call = arguments.finish(opts.timeout);
    ++sequence_;
    const TensorRefs ordinary = arguments.ordinary();
    capi::Request* request = nullptr;
    check(opts.asyncOp ? table->submit(group_, &call, keep(ordinary), &request)
                       : table->run(group_, &call));
    if (!request && arguments.outputs().empty()) return Work::done();
    return c10::make_intrusive<Work>(rank_, type, request,
                                     results && !call.problem ? *results : arguments.outputs(),
                                     ordinary.slice(0, arguments.ordinary_outputs()));
  }

  Started post(Type type, const Tensors& tensors, const int* peer, int tag) {
    const std::string problem = tensors.size() == 1
                                    ? problem_with(tensors[0])
                                    : c10::str("a message is one tensor, not ", tensors.size());
    if (!problem.empty()) throw Failure(table->invalid_argument(problem.c_str()));
    const bool sending = type == Type::SEND;
    const capi::Tensor tensor = describe(tensors[0], /*written=*/!sending);
    if (sending && table->send_at_once(group_, &tensor, *peer, tag))
      return c10::make_intrusive<Work>(rank_, type, nullptr, TensorRefs(), TensorRefs());
    const at::Tensor* const only = tensors.data();
    const TensorRefs ordinary(&only, tensor.symmetric ? 0 : 1);
    capi::Request* request = nullptr;
    check(table->post(group_, &tensor, sending, peer, tag, keep(ordinary), &request));
    return c10::make_intrusive<Work>(rank_, type, request, sending ? TensorRefs() : only,
                                     sending ? TensorRefs() : ordinary);
  }

  const std::unique_ptr<PyObject, void (*)(void*) noexcept> python_;
  capi::Communicator* const group_;
  const c10::intrusive_ptr<Options> options_;
  std::atomic<std::uint64_t> sequence_{0};  // Collectives so far.
};

}  // namespace symmem::backend

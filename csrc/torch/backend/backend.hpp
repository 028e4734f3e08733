// The "symmem" backend as torch's dispatcher calls it. Each method describes its call once, and the
// description goes to the CPU's engine or to the group's CUDA side.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "torch/backend/gpu_group.hpp"
#include "torch/backend/method_names.hpp"

namespace symmem::backend {

/// torch keeps one custom backend for a group, so this one class serves both devices.
class Backend final : public c10d::Backend {
 public:
  using Lists = std::vector<Tensors>;
  using Splits = std::vector<std::int64_t>;
  using Kind = capi::Kind;
  using Type = c10d::OpType;

  /// The arguments are a Communicator of symmem/_torch/process_group, and a GpuGroup or None.
  /// Needs the GIL.
  Backend(const py::object& communicator, const py::object& gpu_group)
      : c10d::Backend(communicator.attr("rank").cast<int>(), communicator.attr("size").cast<int>()),
        communicator_(communicator),
        gpu_(gpu_group.is_none() ? nullptr : std::make_unique<GpuGroup>(gpu_group, *this)),
        options_(c10::make_intrusive<Options>(kName)) {
    const Seconds timeout(communicator.attr("native").attr("timeout").cast<double>());
    options_->timeout = std::chrono::round<std::chrono::milliseconds>(timeout);
    follow_communicator();
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    if (is_one_sparse(tensors)) return allreduce_sparse(tensors, opts);
    return start(Arguments(Type::ALLREDUCE, Kind::all_reduce).on(tensors).reducing(opts.reduceOp),
                 opts, [&](auto& nccl) { return nccl.allreduce(tensors, opts); });
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    if (!is_one_sparse(tensors)) return allreduce(tensors, opts);
    ++sequence_;
    const TensorRefList only = refs_to(tensors);
    if (is_on_gpu(only)) {
      return gpu_->forward(Type::_ALLREDUCE_SPARSE, only, only, opts.asyncOp,
                           [&](auto& nccl) { return nccl.allreduce_sparse(tensors, opts); });
    }
    const py::gil_scoped_acquire gil;
    const py::object task = communicator_.get().attr("all_reduce_sparse")(
        tensors[0], opts.reduceOp == c10d::ReduceOp::SUM, seconds_in(opts.timeout));
    auto work = c10::make_intrusive<Work>(rank_, Type::_ALLREDUCE_SPARSE, only, only,
                                          table->request_of(task.ptr()));
    if (!opts.asyncOp) work->wait_for(0);
    return batched(std::move(work));
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override {
    Arguments arguments(Type::ALLREDUCE_COALESCED, Kind::all_reduce);
    return start(arguments.on_each(tensors).reducing(opts.reduceOp), opts,
                 [&](auto& nccl) { return nccl.allreduce_coalesced(tensors, opts); });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    Arguments arguments(Type::REDUCE, Kind::reduce);
    return start(arguments.on(tensors).reducing(opts.reduceOp).rooted(opts.rootRank), opts,
                 [&](auto& nccl) { return nccl.reduce(tensors, opts); });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    Arguments arguments(Type::BROADCAST, Kind::broadcast);
    return start(arguments.on(tensors).rooted(opts.rootRank), opts,
                 [&](auto& nccl) { return nccl.broadcast(tensors, opts); });
  }

  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    Arguments arguments(Type::ALLGATHER, Kind::all_gather_list);
    return start(arguments.on(arguments.unwrap(outputs), inputs), opts,
                 [&](auto& nccl) { return nccl.allgather(outputs, inputs, opts); });
  }

  WorkPtr all_gather_single(at::Tensor& output, at::Tensor& input,
                            const c10d::AllgatherOptions& opts) override {
    Arguments arguments(Type::_ALLGATHER_BASE, Kind::all_gather);
    return start(arguments.on(output, input), opts,
                 [&](auto& nccl) { return nccl.all_gather_single(output, input, opts); });
  }

  /// `outputs` has a list for each rank, with a tensor for each input.
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override {
    Arguments arguments(Type::ALLGATHER_COALESCED, Kind::all_gather_list);
    Lists by_input(inputs.size());
    TensorRefList by_rank;
    for (const Tensors& of_rank : outputs) {
      if (!arguments.pair_up(of_rank, inputs)) break;
      for (std::size_t at = 0; at < inputs.size(); ++at) {
        by_input[at].push_back(of_rank[at]);
        by_rank.push_back(&of_rank[at]);
      }
    }
    for (std::size_t at = 0; at < inputs.size(); ++at) arguments.on(by_input[at], inputs[at]);
    return start(arguments.returning(by_rank), opts,
                 [&](auto& nccl) { return nccl.allgather_coalesced(outputs, inputs, opts); });
  }

  WorkPtr all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                      const c10d::AllgatherOptions& opts) override {
    Arguments arguments(Type::COALESCED, Kind::all_gather);
    return start(arguments.on_each(outputs, inputs), opts, [&](auto& nccl) {
      return nccl.all_gather_single_coalesced(outputs, inputs, opts);
    });
  }

  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override {
    Arguments arguments(Type::GATHER, Kind::gather_list);
    return start(arguments.on(arguments.unwrap(outputs), inputs).rooted(opts.rootRank), opts,
                 [&](auto& nccl) { return nccl.gather(outputs, inputs, opts); });
  }

#ifdef SYMMEM_HAS_GATHER_SINGLE
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& opts) override {
    Arguments arguments(Type::GATHER, Kind::gather);
    const auto outputs = opts.rootRank == rank_ ? at::TensorList(output) : at::TensorList();
    return start(arguments.on(outputs, input).rooted(opts.rootRank), opts,
                 [&](auto& nccl) { return nccl.gather_single(output, input, opts); });
  }
#endif

  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override {
    Arguments arguments(Type::SCATTER, Kind::scatter_list);
    return start(arguments.on(outputs, arguments.unwrap(inputs)).rooted(opts.rootRank), opts,
                 [&](auto& nccl) { return nccl.scatter(outputs, inputs, opts); });
  }

  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& opts) override {
    Arguments arguments(Type::REDUCE_SCATTER, Kind::reduce_scatter_list);
    return start(arguments.on(outputs, arguments.unwrap(inputs)).reducing(opts.reduceOp), opts,
                 [&](auto& nccl) { return nccl.reduce_scatter(outputs, inputs, opts); });
  }

  WorkPtr reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                const c10d::ReduceScatterOptions& opts) override {
    Arguments arguments(Type::_REDUCE_SCATTER_BASE, Kind::reduce_scatter);
    return start(arguments.on(output, input).reducing(opts.reduceOp), opts,
                 [&](auto& nccl) { return nccl.reduce_scatter_single(output, input, opts); });
  }

  WorkPtr reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override {
    Arguments arguments(Type::COALESCED, Kind::reduce_scatter);
    return start(arguments.on_each(outputs, inputs).reducing(opts.reduceOp), opts, [&](auto& nccl) {
      return nccl.reduce_scatter_single_coalesced(outputs, inputs, opts);
    });
  }

  WorkPtr all_to_all_single(at::Tensor& output, at::Tensor& input, Splits& output_splits,
                            Splits& input_splits, const c10d::AllToAllOptions& opts) override {
    Arguments arguments(Type::ALLTOALL_BASE, Kind::all_to_all_rows);
    return start(arguments.on(output, input).split(output_splits, input_splits), opts,
                 [&](auto& nccl) {
                   return nccl.all_to_all_single(output, input, output_splits, input_splits, opts);
                 });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override {
    Arguments arguments(Type::ALLTOALL, Kind::all_to_all_list);
    return start(arguments.on(outputs, inputs), opts,
                 [&](auto& nccl) { return nccl.alltoall(outputs, inputs, opts); });
  }

  WorkPtr barrier(const c10d::BarrierOptions& opts) override {
    Arguments arguments(Type::BARRIER, Kind::barrier);
    arguments.on({});
    ++sequence_;
    if (WorkPtr work = gpu_ ? gpu_->barrier(arguments, opts, or_groups(opts.timeout)) : nullptr)
      return work;
    return batched(start_on_cpu(arguments, opts.asyncOp, opts.timeout));
  }

  /// `wait_all_ranks` is ignored, since any barrier that times out names all the missing ranks.
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) override {
    start_on_cpu(Arguments(Type::BARRIER, Kind::barrier).on({}), /*async=*/false, opts.timeout);
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return post(Type::SEND, tensors, &peer, tag,
                [&](auto& nccl) { return nccl.send(tensors, peer, tag); });
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return post(Type::RECV, tensors, &peer, tag,
                [&](auto& nccl) { return nccl.recv(tensors, peer, tag); });
  }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return post(Type::RECVANYSOURCE, tensors, nullptr, tag,
                [&](auto& nccl) { return nccl.recvAnysource(tensors, tag); });
  }

  // NCCL's sends and receives deadlock unless a batch of them reaches it as one.
  [[nodiscard]] bool supportsCoalescing() const override { return gpu_ != nullptr; }
  void startCoalescing() override { gpu_ ? gpu_->start_batch() : c10d::Backend::startCoalescing(); }
  WorkPtr endCoalescing() override {
    return gpu_ ? gpu_->end_batch() : c10d::Backend::endCoalescing();
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  [[nodiscard]] const std::string getBackendName() const override { return kName; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void waitForPendingWorks() override { whole_group().call("flush"); }

  void shutdown() override {
    if (c10d::Backend* nccl = nccl_if_made()) nccl->shutdown();
    whole_group().call("shutdown");
  }

  void abort() override {
    if (c10d::Backend* nccl = nccl_if_made()) nccl->abort();
    communicator_.call("abort");
  }

  void setTimeout(std::chrono::milliseconds timeout) override {
    communicator_.call("set_timeout", seconds_in(timeout));
    options_->timeout = timeout;
    if (c10d::Backend* nccl = nccl_if_made()) nccl->setTimeout(timeout);
  }

  bool supportsTensorAlloc(c10::DeviceIndex index) override {
    return communicator_.call<bool>("can_allocate", static_cast<int>(index));
  }

  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    const std::string dtype(c10::getDtypeNames(options.dtype().toScalarType()).first);
    const int index = options.device().is_cpu() ? -1 : std::max<int>(options.device().index(), 0);
    return communicator_.call<at::Tensor>("allocate", size, dtype, index);
  }

  // DeviceMesh splits whenever the group has a device_id.
  [[nodiscard]] bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override {
    const py::gil_scoped_acquire gil;
    const py::object part =
        communicator_.get().attr("split")(store, ranks, seconds_in(opts->timeout));
    if (part.is_none()) return nullptr;
    py::object gpu_part = py::none();
    if (gpu_) gpu_part = gpu_->python().get().attr("split")(part, store, opts->group_name);
    auto made = c10::make_intrusive<Backend>(part, gpu_part);
    made->setBoundDeviceId(bound_device_id_);
    return made;
  }

  // A group that serves CUDA says yes too, so that the error is ours and gives the reason.
  [[nodiscard]] bool supportsShrinking() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<std::int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& opts) override {
    check_serves_only_cpu("shrink_group");
    const py::gil_scoped_acquire gil;
    const py::object rest = communicator_.get().attr("shrink")(
        excluded, (flags & kShrinkAbort) != 0, seconds_in((opts ? opts : options_)->timeout));
    return c10::make_intrusive<Backend>(rest, py::none());
  }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  [[nodiscard]] bool supportsReconfigure() const override { return !gpu_; }

  [[nodiscard]] c10d::ReconfigureHandle get_reconfigure_handle() const override {
    check_serves_only_cpu("reconfigure");
    return communicator_.call<std::string>("reconfigure_handle");
  }

  /// As in Gloo, this returns or throws once the ranks have met, and its Work is complete.
  WorkPtr reconfigure(const c10d::ReconfigureOptions& opts) override {
    check_serves_only_cpu("reconfigure");
    using Handles = std::vector<c10d::ReconfigureHandle>;
    const Handles handles = std::visit(
        [](const auto& given) { return Handles(given.begin(), given.end()); }, opts.handles);
    const py::gil_scoped_acquire gil;
    communicator_.get().attr("reconfigure")(opts.uuid, handles,
                                            std::holds_alternative<Handles>(opts.handles),
                                            seconds_in(opts.timeout.value_or(options_->timeout)));
    rank_ = communicator_.get().attr("rank").cast<int>();
    size_ = communicator_.get().attr("size").cast<int>();
    sequence_ = 0;
    follow_communicator();
    return Work::done();
  }
#endif

  /// Through this, symmem's own calls find the set-up of this backend's group. Needs the GIL.
  [[nodiscard]] py::object membership() const { return communicator_.get().attr("membership"); }

 private:
  static constexpr const char* kName = "symmem";
  static constexpr int kShrinkAbort = 1;  // torch defines SHRINK_ABORT only in Python.

  /// The engine of one membership. A call keeps it, since another thread may reconfigure.
  struct Engine {
    explicit Engine(const py::object& object)
        : owner(object), native(table->communicator_of(object.ptr())) {}

    const PythonObject owner;
    capi::Communicator* const native;
  };

  /// Takes the Communicator's present engine and ranks. Needs the GIL.
  void follow_communicator() {
    const py::handle communicator = communicator_.get();
    options_->global_ranks_in_group =
        communicator.attr("world_ranks").cast<std::vector<std::uint64_t>>();
    auto other = std::make_shared<const Engine>(communicator.attr("native"));
    const std::scoped_lock lock(engine_mutex_);
    engine_.swap(other);
  }

  [[nodiscard]] std::shared_ptr<const Engine> engine() {
    const std::scoped_lock lock(engine_mutex_);
    return engine_;
  }

  void check_serves_only_cpu(const char* call) const {
    if (!gpu_) return;
    throw EngineError(table->usage_error(
        c10::str(call,
                 " is for groups of CPU tensors, but this one has \"cuda:symmem\"; drop the "
                 "symmetric tensors, destroy the group and make a new one")
            .c_str()));
  }

  static bool is_one_sparse(const Tensors& tensors) {
    return tensors.size() == 1 && tensors[0].is_sparse();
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

  /// Python's GpuGroup flushes and shuts down its Communicator too.
  [[nodiscard]] const PythonObject& whole_group() const {
    return gpu_ ? gpu_->python() : communicator_;
  }

  [[nodiscard]] c10d::Backend* nccl_if_made() const {
    return gpu_ ? gpu_->nccl_if_made() : nullptr;
  }

  [[nodiscard]] bool is_on_gpu(TensorRefs tensors) const {
    return gpu_ && gpu_->has_any_of(tensors);
  }

  /// A call's timeout in seconds, or the group's if the call has none.
  [[nodiscard]] double or_groups(std::chrono::milliseconds timeout) const {
    return seconds_in(timeout.count() > 0 ? timeout : options_->timeout);
  }

  /// A batch waits for its calls on CPU tensors too.
  WorkPtr batched(WorkPtr work) {
    if (gpu_) return gpu_->add_to_batch(std::move(work));
    return work;
  }

  template <class CallOptions>
  WorkPtr start(Arguments& arguments, const CallOptions& opts, NcclCall on_nccl) {
    ++sequence_;
    if (is_on_gpu(arguments.outputs()) || is_on_gpu(arguments.inputs()))
      return gpu_->collective(arguments, opts.asyncOp, or_groups(opts.timeout), on_nccl);
    return batched(start_on_cpu(arguments, opts.asyncOp, opts.timeout));
  }

  WorkPtr start_on_cpu(Arguments& arguments, bool async, std::chrono::milliseconds timeout) {
    const capi::CollectiveArgs& call = arguments.for_cpu(timeout);
    const TensorRefs ordinary = arguments.ordinary();
    capi::Request* request = nullptr;
    check(async ? table->submit(engine()->native, &call, keep(ordinary), &request)
                : table->run(engine()->native, &call));
    if (!request && arguments.outputs().empty()) return Work::done();
    return c10::make_intrusive<Work>(rank_, arguments.type(), arguments.results(),
                                     ordinary.slice(0, arguments.ordinary_outputs()), request);
  }

  WorkPtr post(Type type, const Tensors& tensors, const int* peer, int tag, NcclCall on_nccl) {
    const TensorRefList all = refs_to(tensors);
    if (is_on_gpu(all)) return gpu_->forward(type, {}, all, /*async=*/true, on_nccl);
    return batched(post_on_cpu(type, all, peer, tag));
  }

  WorkPtr post_on_cpu(Type type, TensorRefs tensors, const int* peer, int tag) {
    const std::string problem = tensors.size() == 1
                                    ? problem_with(*tensors[0])
                                    : c10::str("a message is one tensor, not ", tensors.size());
    if (!problem.empty()) throw EngineError(table->invalid_argument(problem.c_str()));
    const bool sending = type == Type::SEND;
    const capi::Tensor tensor = describe(*tensors[0], /*written=*/!sending);
    const TensorRefs ordinary = tensor.symmetric ? TensorRefs() : tensors;
    capi::Request* request = nullptr;
    const std::shared_ptr<const Engine> kept = engine();
    if (!sending || !table->send_at_once(kept->native, &tensor, *peer, tag))
      check(table->post(kept->native, &tensor, sending, peer, tag, keep(ordinary), &request));
    if (sending) return c10::make_intrusive<Work>(rank_, type, TensorRefs(), TensorRefs(), request);
    return c10::make_intrusive<Work>(rank_, type, tensors, ordinary, request);
  }

  const PythonObject communicator_;
  std::mutex engine_mutex_;
  std::shared_ptr<const Engine> engine_;
  const std::unique_ptr<GpuGroup> gpu_;  // Null unless the group was made with "cuda:symmem".
  const c10::intrusive_ptr<Options> options_;
  std::atomic<std::uint64_t> sequence_{0};  // It counts collectives, and orders nothing.
};

}  // namespace symmem::backend

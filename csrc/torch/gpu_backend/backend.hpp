// Sends each call to symmem's kernels, to NCCL, or to the backend for CPU tensors.
#pragma once

#include <ATen/core/ivalue.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/gpu_backend/launch.hpp"
#include "torch/gpu_backend/side_stream.hpp"

namespace symmem::backend {

/// torch keeps one custom backend for a group, so this one is given the CPU's tensors too. Where
/// torch has renamed a method, the old name and the new forward to each other.
class GpuBackend final : public c10d::Backend {
 public:
  using Lists = std::vector<Tensors>;
  using Splits = std::vector<std::int64_t>;
  using Kind = capi::Kind;
  using Type = c10d::OpType;

  /// `gpu_group` is a GpuGroup of symmem/_torch/process_group. Needs the GIL.
  explicit GpuBackend(const py::object& gpu_group)
      : GpuBackend(gpu_group, *gpu_group.attr("cpu").cast<c10d::Backend*>()) {}

  Started allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return choose(tensors, opts,
                  {Type::ALLREDUCE, Kind::all_reduce, only(tensors), {}, opts.reduceOp},
                  [&](Backend& to) { return to.allreduce(tensors, opts); });
  }

  Started allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override {
    return choose(tensors, opts,
                  {Type::ALLREDUCE_COALESCED, Kind::all_reduce, tensors, {}, opts.reduceOp},
                  [&](Backend& to) { return to.allreduce_coalesced(tensors, opts); });
  }

  Started broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    return choose(tensors, opts,
                  {Type::BROADCAST, Kind::broadcast, only(tensors), {}, {}, opts.rootRank},
                  [&](Backend& to) { return to.broadcast(tensors, opts); });
  }

  Started allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    return choose(inputs, opts,
                  {Type::ALLGATHER, Kind::all_gather_list,
                   outputs.size() == 1 ? outputs[0] : Tensors(), inputs},
                  [&](Backend& to) { return to.allgather(outputs, inputs, opts); });
  }

  Started _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& opts) override {
    return choose(input, opts, {Type::_ALLGATHER_BASE, Kind::all_gather, {output}, {input}},
                  [&](Backend& to) { return to._allgather_base(output, input, opts); });
  }

  Started allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override {
    return choose(
        inputs, opts, {Type::COALESCED, Kind::all_gather, outputs, inputs},
        [&](Backend& to) { return to.allgather_into_tensor_coalesced(outputs, inputs, opts); });
  }

  Started _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override {
    return choose(
        input, opts,
        {Type::_REDUCE_SCATTER_BASE, Kind::reduce_scatter, {output}, {input}, opts.reduceOp},
        [&](Backend& to) { return to._reduce_scatter_base(output, input, opts); });
  }

  Started reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override {
    return choose(
        inputs, opts, {Type::COALESCED, Kind::reduce_scatter, outputs, inputs, opts.reduceOp},
        [&](Backend& to) { return to.reduce_scatter_tensor_coalesced(outputs, inputs, opts); });
  }

  /// Splits that are equal here need not be on the other ranks, so any splits at all go to NCCL.
  Started alltoall_base(at::Tensor& output, at::Tensor& input, Splits& output_splits,
                        Splits& input_splits, const c10d::AllToAllOptions& opts) override {
    const bool even = output_splits.empty() && input_splits.empty() && input.dim() > 0 &&
                      input.size(0) % size_ == 0;
    const auto call = [&](Backend& to) {
      return to.alltoall_base(output, input, output_splits, input_splits, opts);
    };
    if (!even) return pass_on(Type::ALLTOALL_BASE, {output}, {input}, opts.asyncOp, call);
    return choose(input, opts, {Type::ALLTOALL_BASE, Kind::all_to_all, {output}, {input}}, call);
  }

  /// torch does not say for which device it is. Its own choice is the CPU, unless a GPU was named.
  /// With none named, a barrier must not choose one for NVSHMEM: the program may not have yet.
  Started barrier(const c10d::BarrierOptions& opts) override {
    int device = bound_device_id_ ? bound_device_id_->index() : -1;
    if (!opts.device_ids.empty()) device = static_cast<int>(opts.device_ids.front());
    if (device < 0 && (serves_cpu_ || !ask("has_a_device"))) return noted(cpu_.barrier(opts));
    const Started launched =
        launch({Type::BARRIER, Kind::barrier}, device, opts.asyncOp, opts.timeout);
    return noted(launched ? launched : nccl().barrier(opts));
  }

  Started allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return noted(backend_for(tensors).allreduce_sparse(tensors, opts));
  }
  Started reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    return pass_on(Type::REDUCE, tensors, {}, opts.asyncOp,
                   [&](Backend& to) { return to.reduce(tensors, opts); });
  }
  Started allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override {
    return pass_on(Type::ALLGATHER_COALESCED, joined(outputs), inputs, opts.asyncOp,
                   [&](Backend& to) { return to.allgather_coalesced(outputs, inputs, opts); });
  }
  Started gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override {
    return pass_on(Type::GATHER, joined(outputs), inputs, opts.asyncOp,
                   [&](Backend& to) { return to.gather(outputs, inputs, opts); });
  }
  // NOLINTNEXTLINE(*-use-override): it overrides from torch 2.14.
  Started gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts) {
    const auto forward = [&](auto& to) -> Started {
      if constexpr (requires { to.gather_single(output, input, opts); })
        return to.gather_single(output, input, opts);
      return nullptr;
    };
    return pass_on(Type::GATHER, {output}, {input}, opts.asyncOp, forward);
  }
  Started scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override {
    return pass_on(Type::SCATTER, outputs, joined(inputs), opts.asyncOp,
                   [&](Backend& to) { return to.scatter(outputs, inputs, opts); });
  }
  Started reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& opts) override {
    return pass_on(Type::REDUCE_SCATTER, outputs, joined(inputs), opts.asyncOp,
                   [&](Backend& to) { return to.reduce_scatter(outputs, inputs, opts); });
  }
  Started alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override {
    return pass_on(Type::ALLTOALL, outputs, inputs, opts.asyncOp,
                   [&](Backend& to) { return to.alltoall(outputs, inputs, opts); });
  }
  Started send(Tensors& tensors, int peer, int tag) override {
    return pass_message_on(Type::SEND, tensors,
                           [&](Backend& to) { return to.send(tensors, peer, tag); });
  }
  Started recv(Tensors& tensors, int peer, int tag) override {
    return pass_message_on(Type::RECV, tensors,
                           [&](Backend& to) { return to.recv(tensors, peer, tag); });
  }
  Started recvAnysource(Tensors& tensors, int tag) override {
    return noted(backend_for(tensors).recvAnysource(tensors, tag));
  }
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override {
    cpu_.monitoredBarrier(opts, wait_all_ranks);
  }

  // NCCL's sends and receives deadlock unless a batch of them reaches it as one.
  [[nodiscard]] bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  Started endCoalescing() override {
    Batch ended = std::exchange(batch_, std::nullopt).value_or(Batch());
    const auto end_nccls = [&] { return ended.in_nccl ? nccl().endCoalescing() : nullptr; };
    if (!ended.group) {
      ended.works.push_back(end_nccls());
    } else {
      ended.works.push_back(in_turn(ended.group, Type::COALESCED, {}, std::move(ended.held), [&] {
        ended.unfinished.push_back(end_nccls());
        return ended.unfinished;
      }));
    }
    std::erase_if(ended.works, [](const Started& work) { return !work; });
    return c10::make_intrusive<JointWork>(rank_, std::move(ended.works));
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  [[nodiscard]] const std::string getBackendName() const override { return cpu_.getBackendName(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return cpu_.getBackendOptions(); }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void waitForPendingWorks() override { call("flush"); }

  void setTimeout(std::chrono::milliseconds timeout) override {
    cpu_.setTimeout(timeout);
    if (Backend* made = nccl_) made->setTimeout(timeout);
  }

  bool supportsTensorAlloc(c10::DeviceIndex index) override {
    return cpu_.supportsTensorAlloc(index);
  }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    return cpu_.allocateTensor(size, options);
  }

  // DeviceMesh splits whenever the group has a device_id.
  [[nodiscard]] bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& opts) override {
    const py::gil_scoped_acquire gil;
    py::list members;
    for (const int rank : ranks) members.append(rank);
    const py::object part = python().attr("split")(
        store, members, std::chrono::duration<double>(opts->timeout).count(), opts->group_name);
    if (part.is_none()) return nullptr;
    auto made = c10::make_intrusive<GpuBackend>(part);
    made->setBoundDeviceId(bound_device_id_);
    return made;
  }

  void shutdown() override {
    if (Backend* made = nccl_) made->shutdown();
    call("shutdown");
  }

  void abort() override {
    if (Backend* made = nccl_) made->abort();
    cpu_.abort();
  }

  /// How symmem's own calls find the set-up of this backend's group. Needs the GIL.
  [[nodiscard]] py::object membership() const { return python().attr("membership"); }

 private:
  struct Batch {
    std::vector<Started> works;
    bool in_nccl =
        false;  ///< Whether NCCL is coalescing too. The Works of its calls then mean nothing.
    bool last_was_nccl = false;

    // These three are for NCCL's calls that take turns with the kernels.
    py::handle group;
    std::vector<Started> unfinished;
    Tensors held;
  };

  GpuBackend(const py::object& gpu_group, Backend& cpu)
      : Backend(cpu.getRank(), cpu.getSize()),
        python_(gpu_group.inc_ref().ptr(), table->decref),
        cpu_(cpu),
        serves_cpu_(gpu_group.attr("serves_cpu").cast<bool>()),
        gpu_type_(c10::Device(gpu_group.attr("device_type").cast<std::string>()).type()) {}

  static Tensors only(const Tensors& tensors) { return tensors.size() == 1 ? tensors : Tensors(); }

  static Tensors joined(const Lists& lists) {
    Tensors all;
    for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
    return all;
  }

  [[nodiscard]] py::handle python() const noexcept { return python_.get(); }

  void call(const char* method) const {
    const py::gil_scoped_acquire gil;
    python().attr(method)();
  }

  [[nodiscard]] bool ask(const char* property) const {
    const py::gil_scoped_acquire gil;
    return python().attr(property).cast<bool>();
  }

  [[nodiscard]] bool on_gpu(at::TensorList tensors) const {
    return std::ranges::any_of(tensors, [this](const at::Tensor& tensor) {
      return tensor.defined() &&
             (tensor.device().type() == gpu_type_ ||
              (tensor.has_storage() && gpu_table->is_in_gpu_heap(tensor.storage().data())));
    });
  }

  Backend& nccl() {
    if (!nccl_) {
      const py::gil_scoped_acquire gil;
      auto* const made = python().attr("nccl")().cast<Backend*>();
      made->setBoundDeviceId(bound_device_id_);
      nccl_ = made;
    }
    Backend& made = *nccl_;
    if (batch_ && made.supportsCoalescing()) {
      if (!std::exchange(batch_->in_nccl, true)) made.startCoalescing();
      batch_->last_was_nccl = true;
    }
    return made;
  }

  Backend& backend_for(at::TensorList tensors) { return on_gpu(tensors) ? nccl() : cpu_; }

  Started noted(Started work) {
    ++sequence_;
    if (batch_ && !std::exchange(batch_->last_was_nccl, false)) batch_->works.push_back(work);
    return work;
  }

  /// `tensors` tell the device. `otherwise` makes the call on another backend.
  template <class CallOptions, class Otherwise>
  Started choose(at::TensorList tensors, const CallOptions& opts, const Launch& wanted,
                 const Otherwise& otherwise) {
    if (!on_gpu(tensors) && !on_gpu(wanted.outputs)) return noted(otherwise(cpu_));
    const Started launched =
        wanted.suits_the_kernels()
            ? launch(wanted, wanted.outputs[0].device().index(), opts.asyncOp, opts.timeout)
            : nullptr;
    if (launched) return noted(launched);
    return through_nccl(wanted.type, wanted.outputs, wanted.inputs, opts.asyncOp, otherwise);
  }

  /// For a collective that symmem has no kernel for.
  template <class Call>
  Started pass_on(Type type, const Tensors& outputs, const Tensors& inputs, bool async,
                  const Call& call) {
    if (!on_gpu(outputs) && !on_gpu(inputs)) return noted(call(cpu_));
    return through_nccl(type, outputs, inputs, async, call);
  }

  /// As in torch, a message is ordered with the group's collectives only if it is in a batch.
  template <class Call>
  Started pass_message_on(Type type, const Tensors& tensors, const Call& call) {
    return batch_ ? pass_on(type, tensors, {}, /*async=*/true, call)
                  : noted(call(backend_for(tensors)));
  }

  /// Makes the call on NCCL, in its place among those that the kernels serve.
  template <class Call>
  Started through_nccl(Type type, const Tensors& outputs, const Tensors& inputs, bool async,
                       const Call& call) {
    Backend& to = nccl();
    const py::handle group = before_nccl(/*collective=*/type != Type::SEND && type != Type::RECV);
    if (!group) return noted(call(to));
    ++sequence_;
    Tensors held = joined({outputs, inputs});
    if (!batch_) {
      const Started work =
          in_turn(group, type, outputs, std::move(held), [&] { return std::vector{call(to)}; });
      if (!async) work->synchronize();
      return work;
    }
    Started work;
    side_stream(held).take_turn(group, [&] { work = call(to); }, nullptr);
    batch_->group = group;
    batch_->held.insert(batch_->held.end(), held.begin(), held.end());
    if (!std::exchange(batch_->last_was_nccl, false)) batch_->unfinished.push_back(work);
    return work;
  }

  /// The _C.Group in which a call to NCCL must take its turn, or null. `python()` keeps it alive.
  [[nodiscard]] py::handle before_nccl(bool collective) const {
    const py::gil_scoped_acquire gil;
    const py::object group = python().attr("before_nccl")(collective);
    return group.is_none() ? py::handle() : py::handle(group);
  }

  /// `start` returns NCCL's Works. Waiting for one only makes the side stream wait.
  template <class Start>
  Started in_turn(py::handle group, Type type, const Tensors& outputs, Tensors held,
                  const Start& start) {
    const SideStream side = side_stream(held);
    capi::Completion* completion = nullptr;
    const auto queue = [&] {
      for (const Started& work : start()) {
        if (work) work->wait();
      }
    };
    side.take_turn(group, queue, &completion);
    return c10::make_intrusive<StreamWork>(rank_, type, completion, side.as_torchs(),
                                           /*timeout=*/0, outputs, std::move(held));
  }

  [[nodiscard]] SideStream side_stream(const Tensors& tensors) const {
    const py::gil_scoped_acquire gil;
    return {python().attr("side_stream"),
            gpu_type_ == c10::kCUDA && (tensors.empty() || tensors.back().is_cuda())};
  }

  /// Null if the kernels do not serve this group.
  Started launch(const Launch& wanted, int device, bool async, std::chrono::milliseconds timeout) {
    const py::gil_scoped_acquire gil;
    const py::object group = python().attr("served")(device);
    if (group.is_none()) return nullptr;
    const double seconds =
        std::chrono::duration<double>(timeout.count() > 0 ? timeout : getBackendOptions()->timeout)
            .count();
    capi::Completion* completion = nullptr;
    if (wanted.needs_contiguous_copies()) {
      const Launch copies = wanted.on_contiguous_copies();
      copies.queue(group, seconds, 0, nullptr);
      for (std::size_t rank = 0; rank < wanted.outputs.size(); ++rank)
        wanted.outputs[rank].copy_(copies.outputs[rank]);
    } else if (async) {
      const SideStream side = side_stream(wanted.outputs);
      wanted.queue(group, seconds, side.handle(), &completion);
      return c10::make_intrusive<StreamWork>(rank_, wanted.type, completion, side.as_torchs(),
                                             seconds, wanted.outputs, wanted.tensors());
    } else {
      wanted.queue(group, seconds, 0, wanted.kind == Kind::barrier ? &completion : nullptr);
    }
    return c10::make_intrusive<StreamWork>(rank_, wanted.type, completion, std::nullopt, seconds,
                                           wanted.outputs, wanted.ordinary_outputs());
  }

  const std::unique_ptr<PyObject, void (*)(void*) noexcept>
      python_;  // It keeps the next two alive.
  Backend& cpu_;
  std::atomic<Backend*> nccl_{nullptr};  // Made at its first use.
  const bool serves_cpu_;
  const c10::DeviceType gpu_type_;
  std::optional<Batch> batch_;  // As with NCCL, no other thread may call during a batch.
  std::atomic<std::uint64_t> sequence_{0};
};

}  // namespace symmem::backend

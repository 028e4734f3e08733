// Sends each call to symmem's kernels, to NCCL, or to the backend for CPU tensors.
#pragma once

#include <ATen/core/ivalue.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/gpu_backend/launch.hpp"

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
    return choose(
        input, opts,
        {Type::ALLTOALL_BASE, Kind::all_to_all, even ? Tensors{output} : Tensors(), {input}},
        [&](Backend& to) {
          return to.alltoall_base(output, input, output_splits, input_splits, opts);
        });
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
    return noted(backend_for(tensors).reduce(tensors, opts));
  }
  Started allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override {
    return noted(backend_for(inputs).allgather_coalesced(outputs, inputs, opts));
  }
  Started gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override {
    return noted(backend_for(inputs).gather(outputs, inputs, opts));
  }
  // NOLINTNEXTLINE(*-use-override): it overrides from torch 2.14.
  Started gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts) {
    const auto forward = [&](auto& to) -> Started {
      if constexpr (requires { to.gather_single(output, input, opts); })
        return to.gather_single(output, input, opts);
      return nullptr;
    };
    return noted(forward(backend_for(input)));
  }
  Started scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override {
    return noted(backend_for(outputs).scatter(outputs, inputs, opts));
  }
  Started reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& opts) override {
    return noted(backend_for(outputs).reduce_scatter(outputs, inputs, opts));
  }
  Started alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override {
    return noted(backend_for(inputs).alltoall(outputs, inputs, opts));
  }
  Started send(Tensors& tensors, int peer, int tag) override {
    return noted(backend_for(tensors).send(tensors, peer, tag));
  }
  Started recv(Tensors& tensors, int peer, int tag) override {
    return noted(backend_for(tensors).recv(tensors, peer, tag));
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
    if (ended.in_nccl) ended.works.push_back(nccl().endCoalescing());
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

 private:
  struct Batch {
    std::vector<Started> works;
    bool in_nccl =
        false;  ///< Whether NCCL is coalescing too. The Works of its calls then mean nothing.
    bool last_was_nccl = false;
  };

  GpuBackend(const py::object& gpu_group, Backend& cpu)
      : Backend(cpu.getRank(), cpu.getSize()),
        python_(gpu_group.inc_ref().ptr(), table->decref),
        cpu_(cpu),
        serves_cpu_(gpu_group.attr("serves_cpu").cast<bool>()),
        gpu_type_(c10::Device(gpu_group.attr("device_type").cast<std::string>()).type()) {}

  static Tensors only(const Tensors& tensors) { return tensors.size() == 1 ? tensors : Tensors(); }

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
    return noted(launched ? launched : otherwise(nccl()));
  }

  /// Null if the kernels do not serve this group.
  Started launch(const Launch& wanted, int device, bool async, std::chrono::milliseconds timeout) {
    const py::gil_scoped_acquire gil;
    const py::object group = python().attr("served")(device);
    if (group.is_none()) return nullptr;
    const double seconds =
        std::chrono::duration<double>(timeout.count() > 0 ? timeout : getBackendOptions()->timeout)
            .count();
    std::uintptr_t side_stream = 0;
    std::optional<c10::Stream> as_torchs;
    if (async) {
      const py::object side = python().attr("side_stream");
      side_stream = side.attr("cuda_stream").cast<std::uintptr_t>();
      if (gpu_type_ == c10::kCUDA && (wanted.outputs.empty() || wanted.outputs[0].is_cuda())) {
        as_torchs =
            c10::Stream::unpack3(side.attr("stream_id").cast<c10::StreamId>(),
                                 side.attr("device_index").cast<c10::DeviceIndex>(), c10::kCUDA);
      }
    }
    capi::Completion* completion = nullptr;
    wanted.queue(group, seconds, side_stream,
                 async || wanted.kind == Kind::barrier ? &completion : nullptr);
    return c10::make_intrusive<StreamWork>(rank_, wanted.type, completion, as_torchs, seconds,
                                           wanted.outputs, async ? wanted.tensors() : Tensors());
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

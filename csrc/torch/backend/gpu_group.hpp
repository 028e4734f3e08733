// A group's CUDA side: it sends each call to symmem's kernels, or else to NCCL.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/backend/kernels.hpp"
#include "torch/backend/work.hpp"

namespace symmem::backend {

/// Makes the present call on the NCCL backend that it is given.
using NcclCall = c10::function_ref<WorkPtr(c10d::Backend&)>;

class GpuGroup {
 public:
  /// `python` is the GpuGroup of symmem/_torch/process_group. Needs the GIL.
  GpuGroup(const py::object& python, const c10d::Backend& backend)
      : python_(python),
        backend_(backend),
        serves_cpu_(python.attr("serves_cpu").cast<bool>()),
        device_type_(c10::Device(python.attr("device_type").cast<std::string>()).type()) {}

  [[nodiscard]] const PythonObject& python() const noexcept { return python_; }

  /// Returns null until a call has needed the NCCL backend.
  [[nodiscard]] c10d::Backend* nccl_if_made() const noexcept { return nccl_; }

  [[nodiscard]] bool has_any_of(TensorRefs tensors) const {
    return std::ranges::any_of(tensors, [this](const at::Tensor* tensor) {
      return tensor->defined() &&
             (tensor->device().type() == device_type_ || is_in_gpu_heap(tensor));
    });
  }

  WorkPtr collective(Arguments& arguments, bool async, double timeout, NcclCall on_nccl) {
    if (const auto kernel = kernel_for(arguments, backend_.getSize())) {
      const int device = arguments.outputs()[0]->device().index();
      if (WorkPtr work = launch(*kernel, arguments, device, async, timeout)) return work;
    }
    return forward(arguments.type(), arguments.results(), arguments.tensors(), async, on_nccl);
  }

  /// torch does not say for which device a barrier is. Its own choice is the CPU, unless a GPU was
  /// named. A barrier that names no GPU must not start NVSHMEM, as the program may have yet to set
  /// its device. Returns null if the barrier is the CPU's.
  WorkPtr barrier(Arguments& arguments, const c10d::BarrierOptions& opts, double timeout) {
    const std::optional<at::Device> bound = backend_.getBoundDeviceId();
    int device = bound ? bound->index() : -1;
    if (!opts.device_ids.empty()) device = static_cast<int>(opts.device_ids.front());
    if (device < 0 && serves_cpu_) return nullptr;
    if (device < 0 && !python_.call<bool>("has_a_device")) {
      python_.call<void>("before_cpu_barrier");
      return nullptr;
    }
    if (WorkPtr work = launch(capi::Kind::barrier, arguments, device, opts.asyncOp, timeout))
      return work;
    return forward(arguments.type(), {}, {}, opts.asyncOp,
                   [&](c10d::Backend& nccl) { return nccl.barrier(opts); });
  }

  /// Makes the call on NCCL, in its place among those that the kernels serve. As in torch, a
  /// message has such a place only if it is in a batch.
  WorkPtr forward(c10d::OpType type, TensorRefs outputs, TensorRefs tensors, bool async,
                  NcclCall on_nccl) {
    c10d::Backend& to = nccl();
    const bool coalesced = batch_ && to.supportsCoalescing();
    if (coalesced && !std::exchange(batch_->nccl_coalesces, true)) to.startCoalescing();
    const bool is_message = c10d::isP2POp(type);
    const py::handle group =
        is_message && !batch_ ? py::handle() : before_nccl(!is_message, tensors);
    if (!group) return coalesced ? on_nccl(to) : add_to_batch(on_nccl(to));
    if (!batch_) {
      const WorkPtr work =
          in_turn(group, type, outputs, tensors, [&] { return std::vector{on_nccl(to)}; });
      if (!async) work->synchronize();
      return work;
    }
    WorkPtr work;
    side_stream(tensors).take_turn(group, [&] { work = on_nccl(to); }, nullptr);
    batch_->group = group;
    for (const at::Tensor* tensor : tensors) batch_->tensors.push_back(*tensor);
    if (!coalesced) batch_->in_turn.push_back(work);
    return work;
  }

  void start_batch() { batch_.emplace(); }

  /// Returns `work`, which the batch will wait for if one is open.
  WorkPtr add_to_batch(WorkPtr work) {
    if (batch_) batch_->works.push_back(work);
    return work;
  }

  WorkPtr end_batch() {
    Coalescing batch = std::exchange(batch_, std::nullopt).value_or(Coalescing());
    const auto end_nccls = [&] { return batch.nccl_coalesces ? nccl().endCoalescing() : nullptr; };
    if (batch.group) {
      const auto queue = [&] {
        batch.in_turn.push_back(end_nccls());
        return batch.in_turn;
      };
      batch.works.push_back(
          in_turn(batch.group, c10d::OpType::COALESCED, {}, refs_to(batch.tensors), queue));
    } else {
      batch.works.push_back(end_nccls());
    }
    std::erase_if(batch.works, [](const WorkPtr& work) { return !work; });
    return c10::make_intrusive<Work>(backend_.getRank(), std::move(batch.works));
  }

 private:
  /// The calls between `startCoalescing` and `endCoalescing`.
  struct Coalescing {
    std::vector<WorkPtr> works;
    /// If NCCL is coalescing too, the Works of its single calls mean nothing.
    bool nccl_coalesces = false;

    // These three are for NCCL's calls that take turns with the kernels.
    py::handle group;
    std::vector<WorkPtr> in_turn;
    Tensors tensors;
  };

  /// Returns null if the kernels do not serve this group.
  WorkPtr launch(capi::Kind kernel, Arguments& arguments, int device, bool async, double timeout) {
    const py::gil_scoped_acquire gil;
    const py::object group = python_.get().attr("served")(device);
    if (group.is_none()) return nullptr;
    const auto contiguous = [](const at::Tensor* tensor) { return tensor->is_contiguous(); };
    const bool is_barrier = kernel == capi::Kind::barrier;
    TensorRefList held = arguments.tensors();
    capi::Completion* completion = nullptr;
    std::optional<c10::Stream> stream;
    if (kernel == capi::Kind::all_gather_list && !std::ranges::all_of(held, contiguous)) {
      launch_strided_gather(group, arguments, timeout);
    } else if (async) {
      const SideStream side = side_stream(held);
      launch_kernel(group, kernel, arguments, timeout, side.handle(), &completion);
      stream = side.torch_stream();
    } else {
      launch_kernel(group, kernel, arguments, timeout, 0, is_barrier ? &completion : nullptr);
    }
    if (!completion) {
      // On the caller's own stream, no memory needs protecting. Only the result must last.
      held.clear();
      std::ranges::remove_copy_if(arguments.outputs(), std::back_inserter(held), is_in_gpu_heap);
    }
    // The host waits a second longer than the kernel, so that the kernel's own error comes first.
    StreamEvent event(completion, stream, is_barrier ? timeout + 1 : 0);
    return add_to_batch(c10::make_intrusive<Work>(backend_.getRank(), arguments.type(),
                                                  arguments.results(), held, nullptr,
                                                  std::move(event)));
  }

  c10d::Backend& nccl() {
    if (!nccl_) {
      auto* const made = python_.call<c10d::Backend*>("nccl");
      made->setBoundDeviceId(backend_.getBoundDeviceId());
      nccl_ = made;
    }
    return *nccl_;
  }

  /// The _C.Group in which a call to NCCL must take its turn, or null. `python_` keeps it alive.
  [[nodiscard]] py::handle before_nccl(bool collective, TensorRefs tensors) const {
    const int device = tensors.empty() ? -1 : tensors.back()->device().index();
    const py::gil_scoped_acquire gil;
    const py::object group = python_.get().attr("before_nccl")(collective, device);
    return group.is_none() ? py::handle() : py::handle(group);
  }

  /// `start` returns NCCL's Works. Waiting for such a Work only makes the side stream wait.
  WorkPtr in_turn(py::handle group, c10d::OpType type, TensorRefs outputs, TensorRefs tensors,
                  c10::function_ref<std::vector<WorkPtr>()> start) {
    const SideStream side = side_stream(tensors);
    capi::Completion* completion = nullptr;
    const auto queue = [&] {
      for (const WorkPtr& work : start()) {
        if (work) work->wait();
      }
    };
    side.take_turn(group, queue, &completion);
    return c10::make_intrusive<Work>(backend_.getRank(), type, outputs, tensors, nullptr,
                                     StreamEvent(completion, side.torch_stream(), 0));
  }

  [[nodiscard]] SideStream side_stream(TensorRefs tensors) const {
    const py::gil_scoped_acquire gil;
    return {python_.get().attr("side_stream"),
            device_type_ == c10::kCUDA && (tensors.empty() || tensors.back()->is_cuda())};
  }

  const PythonObject python_;
  const c10d::Backend& backend_;
  const bool serves_cpu_;
  const c10::DeviceType device_type_;
  std::atomic<c10d::Backend*> nccl_{nullptr};  // `python_` keeps it alive.
  std::optional<Coalescing> batch_;  // As with NCCL, no other thread may call during a batch.
};

}  // namespace symmem::backend

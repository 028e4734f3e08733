// The side stream on which a group's asynchronous CUDA calls run, and the events that end them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/FunctionRef.h>

#include "torch/backend/table.hpp"

namespace symmem::backend {

/// The end of a call that has been queued on a stream. An empty event is already complete.
class StreamEvent {
 public:
  StreamEvent() = default;

  /// `stream` is the side stream, if the call is on one that torch knows. With a positive
  /// `host_timeout`, every `wait` blocks the host, as a barrier's must.
  StreamEvent(capi::Completion* completion, std::optional<c10::Stream> stream, double host_timeout)
      : completion_(completion), stream_(stream), host_timeout_(host_timeout) {}

  explicit operator bool() const noexcept { return completion_ != nullptr; }
  [[nodiscard]] const std::optional<c10::Stream>& stream() const noexcept { return stream_; }

  /// Whether the call has ended. Throws if the device has failed.
  [[nodiscard]] bool query() const {
    bool ended = true;
    if (completion_) check(gpu_table->query(completion_.get(), &ended));
    return ended;
  }

  void block_current_stream() const {
    if (completion_) check(gpu_table->block_current_stream(completion_.get()));
  }

  /// Makes the current stream wait. With a positive `timeout`, the host waits too.
  void wait(double timeout) const {
    if (!completion_) return;
    block_current_stream();
    const double limit = timeout > 0 ? timeout : host_timeout_;
    if (limit > 0) check(gpu_table->synchronize(completion_.get(), limit));
  }

  /// Keeps torch's allocator from reusing the tensors' memory before the call has ended.
  void record_stream(at::TensorList tensors) const {
    if (!stream_) return;
    const c10::impl::VirtualGuardImpl device(stream_->device_type());
    for (const at::Tensor& tensor : tensors) {
      if (tensor.has_storage()) device.recordDataPtrOnStream(tensor.storage().data_ptr(), *stream_);
    }
  }

 private:
  struct Drop {
    void operator()(capi::Completion* completion) const noexcept { gpu_table->drop(completion); }
  };

  std::unique_ptr<capi::Completion, Drop> completion_;
  std::optional<c10::Stream> stream_;
  double host_timeout_ = 0;
};

class SideStream {
 public:
  /// `stream` is a torch.cuda.Stream, and must outlast this. Needs the GIL.
  SideStream(py::handle stream, bool known_to_torch)
      : stream_(stream), handle_(stream.attr("cuda_stream").cast<std::uintptr_t>()) {
    if (!known_to_torch) return;
    torch_stream_ =
        c10::Stream::unpack3(stream.attr("stream_id").cast<c10::StreamId>(),
                             stream.attr("device_index").cast<c10::DeviceIndex>(), c10::kCUDA);
  }

  [[nodiscard]] std::uintptr_t handle() const noexcept { return handle_; }
  [[nodiscard]] const std::optional<c10::Stream>& torch_stream() const noexcept {
    return torch_stream_;
  }

  /// Runs `queue` with this stream current, behind the caller's stream and the earlier calls of
  /// `group`, which is a _C.Group. The group's later calls come behind what it has queued here.
  void take_turn(py::handle group, c10::function_ref<void()> queue,
                 capi::Completion** completion) const {
    const py::gil_scoped_acquire gil;
    check(gpu_table->take_empty_turn(group.ptr(), handle_, nullptr));
    stream_.attr("__enter__")();
    const auto leave = [&] { stream_.attr("__exit__")(py::none(), py::none(), py::none()); };
    try {
      const py::gil_scoped_release released;
      queue();
    } catch (...) {
      leave();
      throw;
    }
    leave();
    check(gpu_table->take_empty_turn(group.ptr(), handle_, completion));
  }

 private:
  py::handle stream_;
  std::uintptr_t handle_;
  std::optional<c10::Stream> torch_stream_;
};

}  // namespace symmem::backend

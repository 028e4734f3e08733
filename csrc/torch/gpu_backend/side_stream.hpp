// The stream on which a group's asynchronous calls run, whether symmem's kernels make them or NCCL.
#pragma once

#include "torch/gpu_backend/work.hpp"

namespace symmem::backend {

class SideStream {
 public:
  /// `stream` is a torch.cuda.Stream, and must outlast this. Needs the GIL.
  SideStream(py::handle stream, bool known_to_torch)
      : stream_(stream), handle_(stream.attr("cuda_stream").cast<std::uintptr_t>()) {
    if (!known_to_torch) return;
    as_torchs_ =
        c10::Stream::unpack3(stream.attr("stream_id").cast<c10::StreamId>(),
                             stream.attr("device_index").cast<c10::DeviceIndex>(), c10::kCUDA);
  }

  [[nodiscard]] std::uintptr_t handle() const noexcept { return handle_; }
  [[nodiscard]] const std::optional<c10::Stream>& as_torchs() const noexcept { return as_torchs_; }

  /// Runs `queue` with this stream current, behind the caller's stream and the earlier calls of
  /// `group`, which is a _C.Group. The group's later calls come behind what it has queued here.
  template <class Queue>
  void take_turn(py::handle group, const Queue& queue, capi::Completion** completion) const {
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
  std::optional<c10::Stream> as_torchs_;
};

}  // namespace symmem::backend

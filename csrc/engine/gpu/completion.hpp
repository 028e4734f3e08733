// The end of what has been queued on a stream, for a Work to wait for.
#pragma once

#include "nvshmem/session.hpp"

namespace symmem::engine::gpu {

/// A CUDA event that keeps nothing on the device alive. It is complete once its session has ended.
class Completion {
 public:
  explicit Completion(const std::shared_ptr<nvshmem::Session>& session)
      : session_(session),
        device_(session->weak_device()),
        event_(session->device().take_event()) {}
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;
  ~Completion() {
    if (const auto device = running()) device->give_back(event_);
  }

  /// Makes the event stand for all that has been queued on `stream` so far.
  void record(nvshmem::Stream stream) {
    if (const auto device = running()) {
      captured_ = device->capture_on(stream).has_value();
      device->record(event_, stream);
    }
  }

  /// Makes `stream` wait for the event. The host goes on.
  void block(nvshmem::Stream stream) const {
    if (const auto device = running()) device->wait_for_event(event_, stream);
  }

  /// What a graph has captured counts as done, here and in `await`.
  [[nodiscard]] bool done() const {
    const auto device = running();
    return !device || captured_ || device->has_passed(event_);
  }

  /// Waits on the host, and then throws what the kernels have reported.
  void await(Caller& caller) const {
    const std::shared_ptr<nvshmem::Session> session = session_.lock();
    if (!session || !running() || captured_) return;
    session->await(event_, caller);
    session->check_faults();
  }

 private:
  [[nodiscard]] std::shared_ptr<nvshmem::Device> running() const noexcept {
    return fork_guard_.inherited() ? nullptr : device_.lock();
  }

  ForkGuard fork_guard_;
  const std::weak_ptr<nvshmem::Session> session_;
  const std::weak_ptr<nvshmem::Device> device_;
  nvshmem::Event event_;
  bool captured_ = false;
};

}  // namespace symmem::engine::gpu

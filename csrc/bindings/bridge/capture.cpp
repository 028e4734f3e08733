// Allocations that torch makes under use_mem_pool(capture=True).
//
// torch allocates while it holds locks of its own, such as a random generator's, and other threads
// wait for those with the GIL held. So whatever needs Python is found out beforehand: the heap and
// the world when the context is entered, and the user's line when an operator starts.
#include "bindings/bridge/bridge.hpp"
#include "bindings/gpu/gpu.hpp"
#include "bindings/memory/thread_state.hpp"
#include "bindings/python/caller.hpp"

namespace symmem::bindings {
namespace {

/// Where a thread's captured allocations on one type of device come from.
struct CaptureTarget {
  DeviceHeap* heap = nullptr;
  std::optional<std::weak_ptr<Group>> world;  ///< It is set if allocation is collective.
  std::weak_ptr<nvshmem::Session> session;
};

struct CapturingThread {
  CaptureTarget cpu;
  CaptureTarget gpu;
  UsersPlace place;
  std::string error_message;
};
thread_local CapturingThread capturing_thread;

/// This caller never takes the GIL: it knows the user's line already, and cannot notice Ctrl-C.
class CallerWithoutPython final : public Caller {
 public:
  using Caller::Caller;
  [[nodiscard]] std::string site() override { return capturing_thread.place.site; }
};

void check_may_enter(nvshmem::Session& session, void* stream) {
  if (session.device().capture_on(static_cast<nvshmem::Stream>(stream))) {
    throw Error(ErrorKind::usage,
                "a symmetric tensor cannot be allocated while a CUDA graph is being captured");
  }
  session.check_usable();
}

Lease allocate_from(const CaptureTarget& target, AllocationRequest request, void* stream) {
  CallerWithoutPython caller(timeout_of(*target.heap));
  if (!target.world) return target.heap->allocate(std::move(request), caller);
  const std::shared_ptr<Group> world = target.world->lock();
  if (!world) {
    throw Error(ErrorKind::usage,
                "the world in which use_mem_pool was entered has been destroyed or finalized");
  }
  try {
    if (const auto session = target.session.lock()) check_may_enter(*session, stream);
  } catch (const Error& error) {
    Collective(*world, {.name = "empty"}, caller).refuse(error);
  }
  return target.heap->allocate(std::move(request), world, caller);
}

capi::DeferredError deferred_error(ErrorKind kind, const char* message) {
  capturing_thread.error_message = message;
  return {exception_type(kind).ptr(), capturing_thread.error_message.c_str()};
}

}  // namespace

capi::DeferredError allocate_captured(bool on_gpu, std::size_t nbytes, void* stream,
                                      void** data) noexcept {
  try {
    const CaptureTarget& target = on_gpu ? capturing_thread.gpu : capturing_thread.cpu;
    if (!target.heap) throw Error(ErrorKind::usage, "this thread is not inside use_mem_pool");
    if (target.heap->inherited()) return {};
    if (has_gil()) note_site();  // torch also allocates outside operators, as in torch.load.
    // torch tells its allocator neither the shape nor the dtype.
    const std::array shape{static_cast<std::int64_t>(nbytes)};
    AllocationRequest request =
        make_request(*target.heap, nbytes, "uint8", shape, capturing_thread.place);
    std::shared_ptr<Labels> labels = own_labels(request);
    *data = hand_to_torch(allocate_from(target, std::move(request), stream), std::move(labels), {});
    return {};
  } catch (const Error& error) {
    return deferred_error(error.kind(), error.what());
  } catch (const std::exception& error) {
    return deferred_error(ErrorKind::usage, error.what());
  }
}

void note_site() noexcept {
  const Gil gil;
  // A finalizer that the collector ran here could allocate, or give the GIL to another thread.
  const bool collecting = PyGC_Disable() != 0;
  try {
    capturing_thread.place = find_users_place();
  } catch (const std::exception&) {
    capturing_thread.place = {};
  }
  if (collecting) PyGC_Enable();
}

void bind_bridge_capture(py::module_& module) {
  module.def("capture_from", [](DeviceHeap& heap, const GroupOwner* world) {
    CaptureTarget& target = heap.on_gpu ? capturing_thread.gpu : capturing_thread.cpu;
    target = {&heap, std::nullopt, heap.gpu ? heap.gpu->session : nullptr};
    if (world) target.world = world->group;
    note_site();
  });
}

}  // namespace symmem::bindings

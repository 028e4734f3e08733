#include "bindings/gpu/gpu.hpp"

#include <pybind11/stl.h>

#include "bindings/python/caller.hpp"
#include "bindings/python/site.hpp"
#include "collectives/cuda/transfers.hpp"
#include "signals/device_signals.hpp"
#include "signals/device_words.hpp"

namespace symmem::bindings {

Gpu::Gpu(std::shared_ptr<nvshmem::Session> of, const DeviceHeap& its_heap,
         std::function<void()> check, py::object its_backend)
    : session(std::move(of)),
      heap(&its_heap),
      early_checks(its_backend.attr("early_checks").cast<bool>()),
      check_world(std::move(check)),
      backend(std::move(its_backend)) {}

std::shared_ptr<const Gpu> Gpu::running() {
  if (std::shared_ptr<const Gpu> gpu = DeviceHeap::running_gpu()) return gpu;
  throw Error(ErrorKind::usage, "symmem has been finalized on CUDA");
}

nvshmem::Stream Gpu::current_stream() const {
  return to_stream(backend.attr("stream")().cast<std::uintptr_t>());
}

bool Gpu::has(py::handle tensor) const { return backend.attr("has")(tensor).cast<bool>(); }

void Gpu::check_operand(py::handle tensor, const PlainTensor& read, const char* name) const {
  if (read.tensor.nbytes() == 0 || (read.tensor.lease() ? read.mover.get() == this : has(tensor)))
    return;
  throw Error(ErrorKind::invalid_argument, name, " is on ",
              to_string(py::str(tensor.attr("device"))), ", but symmem runs on ", heap->device());
}

engine::gpu::StreamContext Gpu::context(const GroupOwner& owner, Caller& caller) const {
  return {*session,    owner.group, current_stream(), site_or_unknown(), early_checks,
          check_world, caller};
}

// In each of these, the stream and the site are found before the callee gives up the GIL.

void Gpu::collective(const engine::Operation& operation, const GroupOwner& owner,
                     Seconds timeout) const {
  PythonCaller caller(timeout);
  engine::gpu::run(operation, context(owner, caller));
}

void Gpu::copy(const PeerCopy& copy) const {
  const collectives::cuda::Transfer transfer{
      copy.sending,
      copy.local,
      {copy.lease.data() + copy.start, copy.local.nbytes, &copy.lease},
      copy.joined.group->world_rank(static_cast<int>(copy.peer)),
      current_stream(),
      site_or_unknown()};
  PythonCaller caller(Seconds::zero());
  caller.will_block();
  collectives::cuda::queue_transfer(*session, transfer);
}

void Gpu::signal(const PadSignal& signal, Seconds timeout) const {
  PythonCaller caller(timeout);
  signal.make_on(signals::DeviceSignals(signal.lease, signal.joined, signal.channel,
                                        current_stream(), site_or_unknown(), caller));
}

void Gpu::update(const SymmetricAddress& word, std::size_t size, std::size_t peer,
                 const signals::Update& update, std::byte* old) const {
  PythonCaller caller(word.timeout);
  signals::DeviceWord(word, current_stream(), site_or_unknown(), caller)
      .update(size, peer, update, old);
}

void Gpu::check_update(const SymmetricAddress& word, std::size_t peer,
                       signals::Update::Kind kind) const {
  PythonCaller caller(word.timeout);
  signals::DeviceWord(word, current_stream(), site_or_unknown(), caller).check(peer, kind);
}

void Gpu::wait(const SymmetricAddress& flag, const signals::Condition& condition,
               Seconds timeout) const {
  PythonCaller caller(timeout);
  signals::DeviceWord(flag, current_stream(), site_or_unknown(), caller).wait(condition);
}

void* Gpu::multicast(const Rendezvous& joined, Seconds timeout) const {
  PythonCaller caller(timeout);
  return nvshmem::multicast_address(joined, current_stream(), caller);
}

namespace {

/// Python calls this before each launch of a user's kernel that links NVSHMEM, on the current
/// stream. `arguments` has the addresses of its tensors.
void before_kernel(std::uintptr_t module, const std::vector<std::uintptr_t>& arguments) {
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  nvshmem::Session& session = *gpu->session;
  nvshmem::Stream stream = gpu->current_stream();
  const char* site = site_or_unknown();
  PythonCaller caller(timeout_of(*gpu->heap));
  caller.will_block();
  session.check_usable();
  session.modules().initialize(reinterpret_cast<nvshmem::Module>(nvshmem::pointer_to(module)),
                               stream, caller);
  const std::optional<nvshmem::Capture> capture = session.device().capture_on(stream);
  session.note_collective(capture);  // The kernel may contain collectives.
  for (std::size_t index = 0; capture && index < arguments.size(); ++index) {
    const SymmetricAddress place =
        DeviceHeap::find_place(nvshmem::pointer_to(arguments[index]), nullptr);
    session.pin(capture, std::array{&place.lease}, site);
  }
}

/// Says whether symmem's own kernel serves the group. The first call for a group is collective.
bool is_mapped(const GroupOwner& owner, double timeout) {
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  PythonCaller caller{Seconds(timeout)};
  return engine::gpu::connect(gpu->context(owner, caller)).mapped;
}

}  // namespace

void bind_gpu(py::module_& module) {
  py::module_ nvshmem = module.attr("nvshmem");
  nvshmem.def("before_kernel", before_kernel).def("is_mapped", is_mapped);
  bind_simulated_ranks(nvshmem);
}

}  // namespace symmem::bindings

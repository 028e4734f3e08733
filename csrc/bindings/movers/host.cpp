// The CPU's Mover. Its calls are complete when they return.
#include "bindings/gpu/gpu.hpp"
#include "bindings/movers/mover.hpp"
#include "bindings/python/caller.hpp"
#include "engine/arguments.hpp"
#include "host/tuner.hpp"
#include "signals/host_signals.hpp"
#include "signals/host_words.hpp"

namespace symmem::bindings {
namespace {

/// Each thread finds for itself the faster stores to each peer, since it has a core of its own.
void put(const collectives::Operand& local, std::byte* remote, int world_rank) {
  if (local.nbytes < host::Tuners::kFromBytes) return local.read(remote);
  thread_local host::Tuners tuners;
  const host::Tuners::Choice choice =
      tuners.choose(world_rank, local.nbytes, {.to_peer = host::Stores::streaming});
  const Clock::time_point start = Clock::now();
  local.read(remote, choice.way.to_peer);
  choice.record_since(start);
}

class HostMover : public Mover {
 public:
  void check_operand(py::handle tensor, const PlainTensor& read, const char* name) const override {
    if (read.mover.get() == this || tensor.attr("is_cpu").cast<bool>()) return;
    throw Error(ErrorKind::invalid_argument, name, " is on ",
                to_string(py::str(tensor.attr("device"))), ", but hdl is on the CPU");
  }

  [[nodiscard]] ResultTensor make_result(const Dtype& dtype, std::optional<std::int64_t> count,
                                         py::handle /*like*/) const override {
    return {dtype, count, nullptr};
  }

  void collective(const engine::Operation& operation, const GroupOwner& owner,
                  Seconds timeout) const override {
    PythonCaller caller(timeout);
    engine::OneHost transport;
    engine::run({&operation, 1}, *owner.group, transport, caller);
  }

  void copy(const PeerCopy& copy) const override {
    const collectives::Operand& local = copy.local;
    PythonCaller caller(Seconds::zero());
    if (local.nbytes > collectives::kBriefBytes) caller.will_block();
    std::byte* const remote = copy.joined.mapping->buffers[copy.peer] + copy.start;
    // The peer may be this rank, or the tensor a view of the peer's.
    if (local.overlaps({remote, local.nbytes})) {
      std::memmove(copy.sending ? remote : local.data, copy.sending ? local.data : remote,
                   local.nbytes);
    } else if (copy.sending) {
      put(local, remote, copy.joined.group->world_ranks()[copy.peer]);
    } else {
      local.write(remote, host::stores_for_result(local.nbytes));
    }
    // This comes last, since the peer may revoke its counterpart while this rank is stalled above.
    copy.joined.check_reaches(copy.peer);
  }

  void signal(const PadSignal& signal, Seconds timeout) const override {
    PythonCaller caller(timeout);
    signal.make_on(signals::HostSignals(signal.lease, signal.joined, signal.channel, caller));
  }

  void update(const SymmetricAddress& word, std::size_t size, std::size_t peer,
              const signals::Update& update, std::byte* old) const override {
    static_assert(std::endian::native == std::endian::little);
    const std::uint64_t bits = signals::update_on_host(word, size, peer, update);
    if (old) std::memcpy(old, &bits, size);
  }

  void wait(const SymmetricAddress& flag, const signals::Condition& condition,
            Seconds timeout) const override {
    PythonCaller caller(timeout);
    signals::wait_on_host(flag, condition, caller);
  }
};

/// Stands in for a GPU on which symmem is not running. The ranks only compare their calls.
class AbsentGpu final : public HostMover {
 public:
  void check_operand(py::handle /*tensor*/, const PlainTensor& read,
                     const char* /*name*/) const override {
    if (read.tensor.nbytes() == 0) return;
    throw Error(ErrorKind::usage, "symmem is not running on CUDA; call symmem.init(\"cuda\")");
  }

  void collective(const engine::Operation& operation, const GroupOwner& owner,
                  Seconds timeout) const override {
    PythonCaller caller(timeout);
    const engine::CheckedArguments arguments(operation, *owner.group, caller);
    Collective(*owner.group, arguments.signature(), caller).round();
  }
};

/// The mover is never destroyed, so its reference owns nothing and is copied without atomics.
template <class Lasting>
const MoverRef& lasting_mover() {
  static const auto* const mover = new MoverRef(MoverRef(), new Lasting);
  return *mover;
}

}  // namespace

const MoverRef& host_mover() { return lasting_mover<HostMover>(); }

MoverRef cuda_mover() {
  const MoverRef gpu = DeviceHeap::running_gpu();
  return gpu ? gpu : lasting_mover<AbsentGpu>();
}

}  // namespace symmem::bindings

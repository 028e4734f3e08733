// A network card's atomics are not atomic against a GPU's. So in a world with network peers, every
// update but a plain store goes through NVSHMEM, to mapped peers too.
#include "signals/device_words.hpp"

namespace symmem::signals {

DeviceWord::DeviceWord(const SymmetricAddress& place, nvshmem::Stream stream, const char* site,
                       Caller& caller)
    : place_(place),
      mapping_(static_cast<const nvshmem::CudaMapping&>(*place.rendezvous->mapping)),
      session_(*mapping_.session),
      networked_(!mapping_.network_channels.empty()),
      stream_(stream),
      site_(site),
      caller_(caller) {
  caller.will_block();  // A launch waits while the stream's queue is full.
  networked_ ? session_.check_usable() : session_.check_faults();
  if (networked_ && session_.limited()) {
    throw Error(ErrorKind::backend_unavailable,
                "signals and atomics cannot cross the network while ranks share a GPU without MPS");
  }
  session_.pin(session_.device().capture_on(stream_), std::array{&place.lease}, site_);
}

void DeviceWord::check(std::size_t peer, Update::Kind kind) const {
  if (networked_ || kind == Update::Kind::set) return;
  const auto lacking = session_.without_atomics().find(mapping_.pes[peer]);
  if (lacking == session_.without_atomics().end()) return;
  throw Error(ErrorKind::backend_unavailable, "the link to the GPU of rank ", peer, " ",
              lacking->second, "; a signal with op=\"set\" needs no atomics");
}

void DeviceWord::update(std::size_t size, std::size_t peer, const Update& update,
                        std::byte* old) const {
  check(peer, update.kind);
  // What was sent before must arrive first, by whatever route.
  if (networked_) nvshmem::Session::LockedApi(session_)->quiet(stream_);
  std::byte* const base = mapping_.buffers[peer];
  if (networked_ && (!base || update.kind != Update::Kind::set))
    return update_through_nvshmem(size, mapping_.pes[peer], update, old);
  UpdateJob job{base + place_.offset, old, static_cast<std::uint32_t>(size), update};
  session_.device().launch(nvshmem::Kernel::update, {1, 1}, &job, stream_);
}

void DeviceWord::update_through_nvshmem(std::size_t size, int pe, const Update& update,
                                        std::byte* old) const {
  std::byte* const word = place_.lease.data() + place_.offset;
  if (old) {
    // NVSHMEM's host library declares atomics, but only its device library has them.
    session_.modules().launch(nvshmem::LinkedKernel::atomic, 1,
                              {nvshmem::address_of(word), nvshmem::address_of(old), size,
                               static_cast<std::uint64_t>(update.kind), update.value,
                               update.expected, static_cast<std::uint64_t>(pe)},
                              stream_, caller_);
    return session_.see_network_writes(word, stream_);
  }
  const nvshmem::Session::LockedApi nvshmem(session_);
  nvshmem->signal(reinterpret_cast<std::uint64_t*>(word), update.value,
                  update.kind == Update::Kind::set ? nvshmem::kSignalSet : nvshmem::kSignalAdd, pe,
                  stream_);
  // Otherwise an idle device could have a signal in flight, to a block that is about to be reused.
  nvshmem->quiet(stream_);
}

void DeviceWord::wait(const Condition& condition) const {
  std::byte* const flag = place_.lease.data() + place_.offset;
  const Group& group = *place_.rendezvous->group;
  WaitJob job{reinterpret_cast<const std::uint64_t*>(flag),
              condition,
              session_.device().status_page_on_device(),
              {}};
  job.wait.call = "wait_until";
  job.wait.site = site_;
  job.wait.timeout_ns = nvshmem::in_nanoseconds(caller_.timeout());
  job.wait.rank = static_cast<std::uint32_t>(group.world_rank(group.rank()));
  job.wait.comparison = kComparisonNames[static_cast<std::size_t>(condition.comparison)];
  job.wait.value = condition.value;
  job.wait.is_signed = condition.is_signed;
  session_.device().launch(nvshmem::Kernel::wait_until, {1, 1}, &job, stream_);
  if (networked_) session_.see_network_writes(flag, stream_);
}

}  // namespace symmem::signals

#include "nvshmem/session.hpp"

#include <algorithm>
#include <future>
#include <limits>
#include <utility>

#include "nvshmem/probe.hpp"

namespace symmem::nvshmem {
namespace {

/// Growth also takes page tables and the transports' registrations.
constexpr std::size_t kGrowthMargin = std::size_t{32} << 20U;

/// This stays set if a bootstrap outlasts its caller, since its thread may hold NVSHMEM's lock for
/// ever. Relaxed: it guards no data.
std::atomic<bool> bootstrap_stuck{false};

/// Runs `work`, which cannot be interrupted, on a thread of its own, and says whether it finished
/// within the caller's timeout. `inspect` may throw to give up. The thread is then left to itself.
template <class Work, class Inspect>
bool run_with_timeout(Work work, Caller& caller, const Inspect& inspect) {
  caller.will_block();
  std::packaged_task<void()> task(std::move(work));
  std::future<void> done = task.get_future();
  std::thread thread(std::move(task));
  const Clock::time_point start = Clock::now();
  try {
    while (done.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      caller.check_interrupt();
      inspect();
      if (Clock::now() - start > caller.timeout()) {
        thread.detach();
        return false;
      }
    }
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  done.get();
  return true;
}

Error device_timeout(const Caller& caller) {
  return Error(ErrorKind::peer_timeout, "the work queued on the GPU did not finish within ",
               caller.timeout().count(),
               " s; is it waiting for something that a peer does only after this call?");
}

/// Waits for every stream. The waiting thread shares the device, since it may be left behind.
template <class Inspect>
void synchronize_with_timeout(const std::shared_ptr<Device>& device, Caller& caller,
                              const Inspect& inspect) {
  if (!run_with_timeout([device] { device->synchronize(); }, caller, inspect))
    throw device_timeout(caller);
}

/// Zeroes the lanes and the locks. The staging area needs no initial value.
void clear(Workspace& workspace, const Device& device) {
  device.zero(reinterpret_cast<std::byte*>(&workspace.lanes),
              sizeof workspace - offsetof(Workspace, lanes));
}

/// Keeps the device's resources until the process ends: freeing them could wait for a kernel.
void keep_for_ever(std::shared_ptr<Device> device) noexcept {
  union Immortal {
    std::shared_ptr<Device> kept;
    ~Immortal() {}  // NOLINT(modernize-use-equals-default): a union's would be deleted.
  };
  const Immortal immortal{std::move(device)};
}

}  // namespace

Session::Session(const NvshmemCalls& calls, std::shared_ptr<Device> device, Growth growth,
                 const TeamRules& team_rules)
    : calls_(calls),
      device_(std::move(device)),
      growth_(std::move(growth)),
      teams_(*this, team_rules),
      turns_(*device_) {
  if (bootstrap_stuck.load(std::memory_order_relaxed)) {
    throw Error(ErrorKind::backend_unavailable,
                "an earlier NVSHMEM bootstrap in this process never returned; restart the process");
  }
}

Session::~Session() {
  if (joined_ || fork_guard_.inherited()) keep_for_ever(std::move(device_));
}

void Session::join(const UniqueId& id, int rank, int ranks, Caller& caller) {
  const auto bootstrap = [calls = calls_, device = device_, id, rank, ranks] {
    const std::scoped_lock lock(LockedApi::serial);
    const Device::Scope scope(*device);
    InitAttributes attributes;
    int result = calls.set_unique_id(rank, ranks, &id, &attributes);
    if (result == 0) result = calls.init(kInitWithUniqueId, &attributes);
    // Some releases return 0 though they could not set the device up.
    const int status = calls.status();
    if (result == 0 && status >= static_cast<int>(InitStatus::ready)) {
      if (has_its_teams(calls)) return;
      throw Error(ErrorKind::backend_unavailable,
                  "NVSHMEM says that it has started, but could not set up its proxy or its teams; "
                  "NVSHMEM_DEBUG=INFO makes it say why. Only a new process can try again");
    }
    throw Error(ErrorKind::backend_unavailable, "NVSHMEM ",
                status == static_cast<int>(InitStatus::bootstrapped)
                    ? "found its peers but could not set up the GPU"
                    : "could not reach its peers",
                " (result ", result, "); NVSHMEM_DEBUG=INFO makes it say why");
  };
  bootstrap_stuck.store(true, std::memory_order_relaxed);
  try {
    joined_ = run_with_timeout(bootstrap, caller, [] {});
  } catch (const Error&) {
    bootstrap_stuck.store(false, std::memory_order_relaxed);
    throw;
  }
  if (!joined_) {
    throw Error(
        ErrorKind::backend_unavailable, "NVSHMEM's bootstrap did not finish within ",
        caller.timeout().count(),
        " s; NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME must name an interface that all ranks reach");
  }
  bootstrap_stuck.store(false, std::memory_order_relaxed);
  limited_ = calls_.status() == static_cast<int>(InitStatus::limited);
}

void Session::start(std::shared_ptr<Group> world, Faults::FindDead find_dead,
                    std::map<int, std::string> without_atomics) {
  without_atomics_ = std::move(without_atomics);
  workspace_ = reinterpret_cast<Workspace*>(allocate(kWorkspaceBytes));
  clear(*workspace_, *device_);
  teams_.add_world(*world);
  const LockedApi nvshmem(*this);
  for (int pe = 0; pe < world->size(); ++pe) {
    workspaces_.push_back(pe == world->rank()
                              ? workspace_
                              : static_cast<Workspace*>(nvshmem->pointer(workspace_, pe)));
  }
  has_multicast_ = nvshmem->multicast_pointer(kSharedTeam, workspace_) != nullptr;
  faults_->set_find_dead(std::move(find_dead));
  const std::scoped_lock lock(mutex_);
  world_ = std::move(world);
}

void Session::simulate(std::size_t ranks) {
  while (workspaces_.size() < ranks) {
    auto* const workspace = reinterpret_cast<Workspace*>(device_->allocate(kWorkspaceBytes));
    clear(*workspaces_.emplace_back(workspace), *device_);
  }
}

void Session::end() noexcept {
  if (!joined_) return;
  abandon();
  {
    const Device::Scope scope(*device_);
    // The result is ignored: the peers are committed, so a failure must not stop this rank.
    driver().synchronize_context();
  }
  // Teams and blocks are returned one by one, in an order that all ranks share. NVSHMEM's
  // finalize would not do it if another library still holds a reference.
  teams_.destroy_all();
  modules_.finalize_all();
  {
    const LockedApi nvshmem(*this);
    for (std::byte* base : extents_.bases()) nvshmem->free(base);
    nvshmem->finalize();
  }
  joined_ = false;
  device_.reset();
}

void Session::abandon() noexcept {
  if (!device_ || fork_guard_.inherited()) return;
  if (faults_->failed_rank()) cancel_waits();
  faults_->set_find_dead(nullptr);
  std::shared_ptr<Group> world;  // It outlives the lock: its destructor may run Python.
  const std::scoped_lock lock(mutex_);
  world.swap(world_);
}

void Session::cancel_waits() const noexcept {
  // Relaxed: the kernels only need to see it in the end.
  std::atomic_ref(device_->status_page().cancelled).store(1, std::memory_order_relaxed);
}

void Session::give_up_on(std::optional<int> dead) const {
  if (!dead) return;
  cancel_waits();
  throw Error(ErrorKind::peer_lost, "rank ", *dead,
              " exited or was killed, and NVSHMEM cannot go on without it");
}

void Session::check_usable() {
  check_faults();
  give_up_on(faults_->dead_rank());
  device_->check_health();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Group> world = world_;
  lock.unlock();
  if (world) world->check_not_poisoned();
}

void Session::see_network_writes(void* word, Stream stream) const {
  // This condition always holds. The wait is for the flush that follows it.
  LockedApi(*this)->wait_until(static_cast<std::int32_t*>(word), kAtLeast,
                               std::numeric_limits<std::int32_t>::min(), stream);
}

void Session::drain(Caller& caller) {
  const auto inspect = [this] { give_up_on(faults_->failed_rank()); };
  synchronize_with_timeout(device_, caller, inspect);
  collective_queued_.store(false, std::memory_order_relaxed);
}

void Session::drain_at_exit(Caller& caller) {
  const auto inspect = [this] {
    if (faults_->failed_rank()) cancel_waits();
  };
  try {
    synchronize_with_timeout(device_, caller, inspect);
  } catch (const Error& error) {
    faults_->record(error);
  } catch (const std::exception&) {
    // Python ignores what an exit handler raises, also a KeyboardInterrupt.
    faults_->record(
        Error(ErrorKind::usage,
              "the exit was interrupted before the work queued on the GPU had finished"));
  }
  check_faults();
}

void Session::await(Event event, Caller& caller) {
  constexpr Seconds kYieldFor{1e-3};
  for (const Clock::time_point start = Clock::now(); !device_->has_passed(event);) {
    caller.will_block();
    if (caller.time_left() < Seconds::zero()) throw device_timeout(caller);
    if (Clock::now() - start < kYieldFor) {
      std::this_thread::yield();
      continue;
    }
    caller.check_interrupt();
    give_up_on(faults_->failed_rank());
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

void Session::pin(const std::optional<Capture>& capture, std::span<const Lease* const> leases,
                  const char* site) const {
  if (!capture) return;
  auto pins = std::make_shared<std::vector<Pin>>();
  for (const Lease* lease : leases) {
    if (*lease) pins->emplace_back(*lease, PinRecord{PinRecord::HolderKind::graph, site});
  }
  if (!pins->empty()) device_->keep_with(*capture, std::move(pins));
}

void Session::check_room(std::size_t size) const {
  if (!growth_.fixed.empty()) return;
  std::unique_lock lock(mutex_);
  if (!growth_.shared && extents_.has_gap(size)) return;
  const std::size_t backed = round_up(extents_.backed_bytes(), growth_.granule);
  lock.unlock();

  const std::size_t step = round_up(size, growth_.granule);
  if (backed + step >= growth_.ceiling) {
    throw Error(ErrorKind::out_of_memory, "NVSHMEM's heap of ", bytes_text(backed),
                " would have to grow by ", bytes_text(step), ", and must stay under ",
                bytes_text(growth_.ceiling), " (see NVSHMEM_MAX_MEMORY_PER_GPU)");
  }
  const std::size_t free = device_->free_memory();
  if (step + kGrowthMargin > free / growth_.ranks_on_card) {
    throw Error(
        ErrorKind::out_of_memory, "NVSHMEM's heap would have to grow by ", bytes_text(step),
        growth_.ranks_on_card > 1 ? cat(" for each of ", growth_.ranks_on_card, " ranks") : "",
        ", and the GPU has ", bytes_text(free),
        " free (torch.cuda.empty_cache() may release more)");
  }
}

void Session::note_collective(const std::optional<Capture>& capture) {
  if (capture) return device_->keep_with(*capture, in_graphs_);
  collective_queued_.store(true, std::memory_order_relaxed);
}

bool Session::has_collectives() const noexcept {
  return collective_queued_.load(std::memory_order_relaxed) || has_captured_collectives();
}

std::byte* Session::allocate(std::size_t size) {
  auto* base = static_cast<std::byte*>(LockedApi(*this)->malloc(size));
  if (!base) {
    throw Error(ErrorKind::out_of_memory, "NVSHMEM's heap has no room for ", bytes_text(size),
                growth_.fixed.empty() ? "" : ". ", growth_.fixed);
  }
  const std::byte* end = base + size;
  const std::byte* backed_to = device_->end_of_mapping(end - 1);
  // NVSHMEM's heap grows by less than two granules beyond the block. If the driver reports more, or
  // nothing, assume only that the block itself is backed.
  const bool covers_block = backed_to && backed_to >= end;
  const bool too_far = covers_block && growth_.fixed.empty() &&
                       static_cast<std::size_t>(backed_to - end) >= 2 * growth_.granule;
  if (!covers_block || too_far) backed_to = end;
  const std::scoped_lock lock(mutex_);
  extents_.add({base, size}, backed_to);
  return base;
}

void Session::free(std::byte* base) noexcept {
  LockedApi(*this)->free(base);
  const std::scoped_lock lock(mutex_);
  extents_.remove(base);
}

std::span<std::byte> Session::block_at(std::byte* address) const {
  const std::scoped_lock lock(mutex_);
  return extents_.block_at(address);
}

std::size_t Session::backed_bytes() const noexcept {
  const std::scoped_lock lock(mutex_);
  return extents_.backed_bytes();
}

}  // namespace symmem::nvshmem

// One reference to NVSHMEM, from its bootstrap to its finalize, and everything made under it.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>

#include "core/lease.hpp"
#include "nvshmem/device.hpp"
#include "nvshmem/extents.hpp"
#include "nvshmem/lanes.hpp"
#include "nvshmem/modules.hpp"
#include "nvshmem/teams.hpp"
#include "nvshmem/turns.hpp"

namespace symmem::nvshmem {

/// How NVSHMEM's heap grows, as its options and the placement of ranks decide.
struct Growth {
  std::size_t granule;
  std::size_t ceiling;
  std::size_t ranks_on_card;  ///< The heaps of all these ranks grow at once.
  /// Why the heap never grows, or empty if it does. A fixed heap refuses harmlessly when full.
  std::string fixed;
  bool shared;  ///< Whether another library allocates from the heap too.
};

/// Nothing here checks that the ranks agree: each "collective" method must follow a round that has
/// shown it. Callers drop the GIL before anything that enters NVSHMEM, whose lock may be held by a
/// thread that waits for peers.
///
/// A session that is destroyed without `end` abandons what it holds, since NVSHMEM can give it back
/// only together with all ranks.
class Session {
 public:
  static constexpr std::size_t kWorkspaceBytes = (sizeof(Workspace) + 511) / 512 * 512;

  /// Gives access to NVSHMEM's functions. While it lives it holds a process-wide lock, since
  /// NVSHMEM serves one thread at a time, and keeps the device's context current.
  class LockedApi {
   public:
    explicit LockedApi(const Session& session)
        : calls_(session.calls_), lock_(serial), scope_(session.device()) {}
    const NvshmemCalls* operator->() const noexcept { return &calls_; }

   private:
    friend class Session;
    static inline std::mutex serial;
    const NvshmemCalls& calls_;
    std::scoped_lock<std::mutex> lock_;
    Device::Scope scope_;
  };

  Session(const NvshmemCalls& calls, std::shared_ptr<Device> device, Growth growth,
          const TeamRules& team_rules);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Collective. Takes the reference, within the caller's timeout.
  void join(const UniqueId& id, int rank, int ranks, Caller& caller);

  /// Collective, once every rank has joined. `find_dead` names a rank that is known to have died.
  /// `without_atomics` says, for each mapped PE that atomics must not be sent to, why not.
  void start(std::shared_ptr<Group> world, Faults::FindDead find_dead,
             std::map<int, std::string> without_atomics);

  /// Replaces `join` and `start` by giving several ranks a workspace each on this one device. Only
  /// symmem's own collective kernel can then be used.
  void simulate(std::size_t ranks);

  /// Collective. Returns every block and team, the reference and the device.
  void end() noexcept;

  /// Lets go of the world. A kernel that is still waiting keeps its deadline, unless a rank has
  /// failed. Local; `end` may follow.
  void abandon() noexcept;

  [[nodiscard]] bool joined() const noexcept { return joined_; }
  [[nodiscard]] bool limited() const noexcept { return limited_; }
  [[nodiscard]] Device& device() const noexcept { return *device_; }
  [[nodiscard]] std::weak_ptr<Device> weak_device() const noexcept { return device_; }
  [[nodiscard]] Workspace& workspace() const noexcept { return *workspace_; }
  [[nodiscard]] bool has_multicast() const noexcept { return has_multicast_; }
  [[nodiscard]] Lanes& lanes() noexcept { return lanes_; }
  [[nodiscard]] const std::map<int, std::string>& without_atomics() const noexcept {
    return without_atomics_;
  }
  [[nodiscard]] Modules& modules() noexcept { return modules_; }
  [[nodiscard]] Teams& teams() noexcept { return teams_; }
  [[nodiscard]] Turns& turns() noexcept { return turns_; }

  /// Every rank's workspace, or null for a peer that only the network reaches.
  [[nodiscard]] const std::vector<Workspace*>& workspaces() const noexcept { return workspaces_; }

  /// Throws the fault for which a kernel has stopped the device, if there is one.
  void check_faults() const { faults_->check(); }

  /// Throws if entering NVSHMEM could hang or end the process.
  void check_usable();

  /// Makes what the network card has written visible to the stream's later work. `word` is any
  /// aligned 4 bytes of symmetric memory.
  void see_network_writes(void* word, Stream stream) const;

  /// Waits for every stream, within the caller's timeout.
  void drain(Caller& caller);

  /// The drain at the process's exit. Work that fails, or is not seen to end, counts as a fault,
  /// which this throws. A peer's failure is none by itself: it only ends the kernels that are
  /// waiting.
  void drain_at_exit(Caller& caller);

  /// Waits for an event, within the caller's timeout.
  void await(Event event, Caller& caller);

  /// During a capture, makes the graph keep these allocations pending for as long as it lives.
  void pin(const std::optional<Capture>& capture, std::span<const Lease* const> leases,
           const char* site) const;

  /// Throws `out_of_memory` unless `allocate(size)` is safe.
  void check_room(std::size_t size) const;

  /// Both are collective, and must follow a `drain` if `has_collectives`. `allocate` throws
  /// `out_of_memory` on every rank if the heap is full and NVSHMEM survives that.
  std::byte* allocate(std::size_t size);
  void free(std::byte* base) noexcept;

  [[nodiscard]] std::span<std::byte> block_at(std::byte* address) const;
  [[nodiscard]] std::size_t backed_bytes() const noexcept;

  /// Notes that one of NVSHMEM's collectives is being queued. If captured, it may run at any time.
  void note_collective(const std::optional<Capture>& capture);

  /// Whether one of NVSHMEM's collectives may be unfinished. That matters because the barrier
  /// inside `allocate` and `free` shares their counter.
  [[nodiscard]] bool has_collectives() const noexcept;
  [[nodiscard]] bool has_captured_collectives() const noexcept {
    return in_graphs_.use_count() > 1;
  }

 private:
  void cancel_waits() const noexcept;
  /// If `dead` names a rank, ends the kernels' waits and throws.
  void give_up_on(std::optional<int> dead) const;

  const NvshmemCalls calls_;
  std::shared_ptr<Device> device_;  // Shared only with a thread that outlasts its deadline.
  const std::shared_ptr<Faults> faults_ = device_->faults();
  const Growth growth_;
  ForkGuard fork_guard_;

  // `join` and `start` set these, before any other thread can use the session.
  bool joined_ = false;
  bool limited_ = false;
  bool has_multicast_ = false;
  Workspace* workspace_ = nullptr;
  std::vector<Workspace*> workspaces_;
  std::map<int, std::string> without_atomics_;

  Modules modules_{*this};
  Lanes lanes_;
  Teams teams_;
  Turns turns_;

  // Relaxed: callers order a collective and the next allocation themselves.
  std::atomic<bool> collective_queued_{false};
  // Each graph that has captured one of NVSHMEM's collectives holds a share of this.
  const std::shared_ptr<void> in_graphs_ = std::make_shared<char>();

  mutable std::mutex mutex_;  // Guards the rest. Never held while waiting.
  std::shared_ptr<Group> world_;
  Extents extents_;
};

}  // namespace symmem::nvshmem

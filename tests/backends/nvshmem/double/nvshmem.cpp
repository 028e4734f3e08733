// NVSHMEM's host library, as harsh as release 3.4.5. All ranks' heaps are in one memfd.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "double.hpp"

namespace {

using Signature = std::array<std::size_t, 4>;

constexpr int kMostRanks = 8, kWorld = 0, kPredefinedTeams = 6, kTeamSlots = 256;
constexpr int kBootstrapped = 1, kReady = 2, kLimited = 3;
constexpr std::size_t kStride = std::size_t{8} << 30;  // From one rank's heap to the next.
constexpr std::size_t kUnit = 512, kScribble = 64 << 10;
constexpr long kCommunicatorBytes = 64 << 20;

struct Team {
  std::atomic<std::uint64_t> id;
  std::atomic<unsigned> arrivals, generation;
  int members[kMostRanks];
  Signature calls[kMostRanks];
};

struct Membership {
  int rank, size;
};

struct Put {
  char* to;
  std::vector<char> data;
  int signal_op = 0;  ///< If it is a signal, whose data is its value.
};

struct State {
  int status = 0, references = 0, pe = 0, pes = 0;
  char* file = nullptr;  ///< The teams, and then the heaps.
  std::map<int, Membership> teams;
  int* team_pool = nullptr;  ///< The sizes of the predefined teams, once they have been set up.
  std::atomic<long> calls{0};

  // Options are read once, at the first bootstrap.
  bool latched = false, uses_nccl = false, shares_multicast = false, has_multicast = false;
  bool has_transport = false, has_local_proxy = false;
  long most_teams = 0, teams_taken = 0;
  std::size_t own_use = 0;  ///< At the start of the heap.
  std::jthread proxy;
  long communicators = 0;
  std::shared_ptr<void> in_graphs =
      std::make_shared<char>();           ///< Shared by graphs with NCCL's calls.
  std::atomic<int> world_collectives{0};  ///< Queued on streams, and unfinished.

  std::mutex mutex;                           // Guards the rest.
  std::map<std::size_t, std::size_t> blocks;  ///< Offset and size.
  std::vector<std::size_t> mappings;          ///< The end of each physical piece.
  std::vector<Put> in_flight;
  std::string log;
}& state = *new State;

char* heap_of(int pe) { return state.file + kStride * (pe + 1); }
std::size_t heap_size() { return state.mappings.empty() ? 0 : state.mappings.back(); }
std::size_t offset_of(const void* at) { return static_cast<const char*>(at) - heap_of(state.pe); }
std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }
bool is_fixed() {
  return setting("NVSHMEM_DISABLE_CUDA_VMM") != 0 || setting("DOUBLE_NO_GPUDIRECT");
}
bool is_3_4() { return setting("DOUBLE_MINOR_VERSION", 4) == 4; }
bool is_before_3_9() { return setting("DOUBLE_MINOR_VERSION", 4) < 9; }
Team& shared(int team) { return reinterpret_cast<Team*>(state.file)[team]; }

bool is_mapped(int pe) {
  // p2p.cpp: only a fabric reaches a card that neither CUDA nor NVML can open.
  const long clique = setting("DOUBLE_FABRIC", 1);
  if (setting("DOUBLE_CGROUP")) return pe / clique == state.pe / clique;
  const long on_host =
      setting("DOUBLE_RANKS_PER_NVLINK", setting("DOUBLE_RANKS_PER_HOST", kMostRanks));
  return pe / on_host == state.pe / on_host;
}

std::vector<int> members_of(int team) {
  return {shared(team).members, shared(team).members + state.teams[team].size};
}

/// 0 if the members are not evenly spaced.
int stride_of(const std::vector<int>& members) {
  for (std::size_t at = 2; at < members.size(); ++at) {
    if (members[at] - members[at - 1] != members[1] - members[0]) return 0;
  }
  return members.size() > 1 ? members[1] - members[0] : 1;
}

// Before 3.9, nvshmemx_team_init leaves the team's `start` at -1. The next two follow from that.

/// team_internal.cpp takes teams of equal start, stride and size for the same, and gives the new
/// one the old one's multicast object, while members that lack the old one wait for a new object.
void set_up_multicast(int team) {
  const std::vector<int> members = members_of(team);
  if (!state.has_multicast || !std::ranges::all_of(members, is_mapped)) return;
  if (!state.shares_multicast || !is_before_3_9() || stride_of(members) == 0) return;
  for (const auto& [other, self] : state.teams) {
    const std::vector<int> theirs = members_of(other);
    require(other == kWorld || theirs == members || theirs.size() != members.size() ||
                stride_of(theirs) != stride_of(members),
            "a team took another's multicast object, so its other members hang");
  }
}

/// barrier.cuh has a form for each radix that is a power of two. For any other, an evenly spaced
/// team finds its peers from `start`. The radix of a team of mapped peers is its size.
void require_sound_barrier(int team) {
  const std::vector<int> members = members_of(team);
  const long size = std::ssize(members);
  const long radix = std::ranges::all_of(members, is_mapped)
                         ? size
                         : std::min(size, setting("NVSHMEM_BARRIER_TG_DISSEM_KVAL", 2));
  require(
      team == kWorld || !is_before_3_9() || stride_of(members) == 0 || (radix & (radix - 1)) == 0,
      "a team's barrier signalled PE -1");
}

void latch_options() {
  if (std::exchange(state.latched, true)) return;
  state.uses_nccl = !setting("NVSHMEM_DISABLE_NCCL");
  state.shares_multicast = !setting("NVSHMEM_DISABLE_NVLS_SHARING");
  state.has_multicast = setting("DOUBLE_MULTICAST") && !setting("NVSHMEM_DISABLE_NVLS");
  const char* transport = std::getenv("NVSHMEM_REMOTE_TRANSPORT");
  state.has_transport =
      !setting("DOUBLE_NO_INFINIBAND") && (!transport || std::strcmp(transport, "none") != 0);
  state.has_local_proxy = !setting("NVSHMEM_DISABLE_LOCAL_ONLY_PROXY");
  state.most_teams = setting("NVSHMEM_MAX_TEAMS", is_3_4() ? 32 : is_before_3_9() ? 128 : 256);
}

/// team_internal.cpp: from 3.5 on, a team with multicast is copied 15 times as soon as it is made.
void take_teams(long count, long with_multicast) {
  state.teams_taken += count + (state.has_multicast && !is_3_4() ? 15 * with_multicast : 0);
  require(state.teams_taken <= state.most_teams, "no more teams");
}

/// team_internal.cpp reserves space for every team that there could be, and proxy.cpp two buffers.
std::size_t own_use() {
  const std::size_t teams = std::max(state.most_teams, state.has_multicast ? 64L : 6L);
  const std::size_t sync = 2 * 27648, words = (is_3_4() ? 2 : 4) * sync + (1 << 16) + 10 * 27648 +
                                              4 * state.pes * 2048 / 8 + 2 * 27648;
  return teams * words * 8 + (state.has_transport ? 10 << 20 : 0);
}

/// The real thread spins. With a transport it calls InfiniBand's driver, which releases after 3.5.1
/// unload in an exit handler, whether or not the thread has been stopped.
void start_proxy() {
  if (!state.has_transport && !state.has_local_proxy) return;
  state.proxy = std::jthread([](std::stop_token stop) {
    while (!stop.stop_requested()) ::usleep(20'000);
  });
  ::pthread_setname_np(state.proxy.native_handle(), "nvshmem proxy");
  if (!state.has_transport || setting("DOUBLE_MINOR_VERSION", 4) <= 5) return;
  Dl_info self;
  ::dladdr(reinterpret_cast<void*>(start_proxy), &self);
  const std::string path = self.dli_fname;
  static const std::string& driver =
      *new std::string(path.substr(0, path.rfind('/')) + "/libibverbs.so.1");
  static void* const loaded = ::dlopen(driver.c_str(), RTLD_LAZY);
  require(loaded, "the stand-in for InfiniBand's driver is missing");
  [[maybe_unused]] static const int once = std::atexit([] {
    ::dlclose(loaded);
    require(!state.proxy.joinable() || ::dlopen(driver.c_str(), RTLD_LAZY | RTLD_NOLOAD),
            "the proxy thread called a driver that had been unloaded");
  });
}

void add_communicators(long count) {
  if (!state.uses_nccl || state.pes == 1 || setting("DOUBLE_ONE_CARD")) return;
  require(take_device_memory(count * kCommunicatorBytes), "NCCL is out of memory");
  state.communicators += count;
}

void require_no_nccl_in_graphs() {
  require(state.in_graphs.use_count() == 1, "ncclCommDestroy waits for a graph");
}

void note(const std::string& call, std::size_t first = 0, std::size_t second = 0) {
  const std::scoped_lock lock(state.mutex);
  state.log += call + " " + std::to_string(first) + " " + std::to_string(second) + "\n";
}

/// Opens each call that needs a running library.
struct Entry {
  static inline std::atomic<bool> taken;
  Entry() {
    ++state.calls;
    require(state.status >= kReady, "NVSHMEM is not running");
    require(!taken.exchange(true), "two threads are inside NVSHMEM");
    require(!is_faulted(), "a CUDA call inside NVSHMEM failed");
    require_context();
  }
  ~Entry() { taken = false; }
};

void require_own_gpu() {
  require(state.status != kLimited, "this call is not supported while ranks share a GPU");
}

void require_symmetric(const void* address, std::size_t size) {
  require(offset_of(address) < kStride, "an address is not symmetric");
  require_live(address, size);
}

void apply_signal(char* at, std::uint64_t value, int op) {
  const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(at));
  op == 9 ? word.store(value) : static_cast<void>(word.fetch_add(value));
}

/// Network puts land only now, and not in their order.
void deliver() {
  std::vector<Put> puts;
  {
    const std::scoped_lock lock(state.mutex);
    puts.swap(state.in_flight);
  }
  for (auto put = puts.rbegin(); put != puts.rend(); ++put) {
    require_live(put->to, put->data.size());
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (put->signal_op == 0) {
      std::memcpy(put->to, put->data.data(), put->data.size());
    } else {
      apply_signal(put->to, *reinterpret_cast<std::uint64_t*>(put->data.data()), put->signal_op);
    }
  }
}

/// A barrier, at which all members must have made the same call. It waits for ever.
void meet(int team, Membership self, const Signature& call) {
  Team& slot = shared(team);
  const auto barrier = [&] {
    const unsigned generation = slot.generation;
    if (++slot.arrivals == static_cast<unsigned>(self.size)) slot.arrivals = 0, ++slot.generation;
    for (int tries = 0; slot.generation == generation; ++tries) {
      tries < 4 ? ::sched_yield() : ::usleep(100);
    }
  };
  deliver();
  slot.calls[self.rank] = call;
  barrier();
  require(std::count(slot.calls, slot.calls + self.size, call) == self.size,
          "ranks made different collective calls");
  barrier();
}

void host_barrier(const Signature& call) {
  require_no_capture();
  require(state.world_collectives == 0, "a host barrier overlaps a collective on a stream");
  run_on_private_stream([&] { meet(kWorld, {state.pe, state.pes}, call); });
}

void grow(std::size_t size) {
  const std::size_t step = round_up(size, setting("NVSHMEM_CUMEM_GRANULARITY", 512 << 20));
  const std::size_t ceiling = setting("NVSHMEM_MAX_MEMORY_PER_GPU", kStride);
  require(heap_size() + step < ceiling && take_device_memory(step), "the heap could not grow");
  state.mappings.push_back(heap_size() + step);
}

/// Leaves a block's pages returned, and both its ends unlike zero and unlike what they held.
void scribble(std::size_t offset, std::size_t size, int value) {
  char* base = heap_of(state.pe) + offset;
  const std::size_t end = std::min(size, kScribble);
  const std::size_t first = round_up(offset + end, 4096),
                    last = (offset + size - end) / 4096 * 4096;
  if (first < last) ::madvise(heap_of(state.pe) + first, last - first, MADV_REMOVE);
  std::memset(base, value, end);
  std::memset(base + size - end, value, end);
}

/// Queues a collective. `send(member, its heap minus ours)` writes to a peer without waiting for
/// it.
template <class Send>
int collective(const char* name, int team, Signature call, void* stream, Send send) {
  const Entry entry;
  require_own_gpu();
  require(state.teams.contains(team), "an unknown team");
  require_sound_barrier(team);
  note(name, call[2]);
  const bool on_nccl = state.communicators != 0 && std::strcmp(name, "barrier") != 0;
  if (on_nccl && is_capturing(stream)) keep_in_graph(stream, state.in_graphs);
  const Membership self = state.teams[team];
  const int counted = team == kWorld && !is_capturing(stream);
  state.world_collectives += counted;
  call[3] = call[3] * 256 + name[0] + name[1];
  enqueue(stream, [=] {
    for (int rank = 0; rank < self.size; ++rank) {
      send(self, rank, heap_of(shared(team).members[rank]) - heap_of(state.pe));
    }
    meet(team, self, call);
    state.world_collectives -= counted;
  });
  return 0;
}

void copy(char* to, const char* from, std::size_t size, std::ptrdiff_t shift) {
  require_symmetric(to, size);
  require_symmetric(from, size);
  if (to + shift != from) std::memcpy(to + shift, from, size);
}

void require_apart(int team, const char* to, const char* from, std::size_t size,
                   bool from_is_whole) {
  const std::size_t whole = size * state.teams[team].size;
  require(to + whole <= from || from + (from_is_whole ? whole : size) <= to,
          "the operands overlap");
}

struct Attributes {
  int version;
  void* communicator;
  alignas(8) int arguments_version;
  alignas(8) int id_version;
  const char* id;
  int rank, ranks;
};

}  // namespace

bool find_mapping(std::uintptr_t address, std::uintptr_t* base, std::size_t* size) {
  const std::scoped_lock lock(state.mutex);
  const auto heap = reinterpret_cast<std::uintptr_t>(heap_of(state.pe));
  const auto end = std::ranges::upper_bound(state.mappings, address - heap);
  if (end == state.mappings.end()) return false;
  const std::size_t begin = end == state.mappings.begin() ? 0 : end[-1];
  return *base = heap + begin, *size = *end - begin, true;
}

void require_live(const void* address, std::size_t size) {
  const std::size_t from_first = static_cast<const char*>(address) - heap_of(0);
  if (!state.file || from_first >= kStride * kMostRanks) return;
  const std::size_t offset = from_first % kStride;
  const std::scoped_lock lock(state.mutex);
  auto block = state.blocks.upper_bound(offset);
  require(block != state.blocks.begin() && (--block, offset + size <= block->first + block->second),
          "the device touched memory that is not allocated");
}

bool is_in_a_peers_heap(const void* address) {
  const std::size_t pe =
      static_cast<std::size_t>(static_cast<const char*>(address) - heap_of(0)) / kStride;
  return state.file && pe < kMostRanks && static_cast<int>(pe) != state.pe;
}

bool has_network_peers() { return !is_mapped(0) || !is_mapped(state.pes - 1); }

void device_put(char* to, const char* from, std::size_t size, int pe) {
  require(pe >= 0 && pe < state.pes, "put to an unknown PE");
  require_symmetric(to, size);
  is_mapped(pe) ? require_live(from, size) : require_symmetric(from, size);
  char* there = heap_of(pe) + offset_of(to);
  if (is_mapped(pe)) return static_cast<void>(std::memcpy(there, from, size));
  const std::scoped_lock lock(state.mutex);
  state.in_flight.push_back({there, {from, from + size}});
}

void device_get(char* to, const char* from, std::size_t size, int pe) {
  require(pe >= 0 && pe < state.pes, "get from an unknown PE");
  require_symmetric(from, size);
  is_mapped(pe) ? require_live(to, size) : require_symmetric(to, size);
  std::memcpy(to, heap_of(pe) + offset_of(from), size);
}

/// It overtakes the puts that are in flight.
std::uint64_t device_atomic(char kind, void* word, std::size_t size, std::uint64_t value,
                            std::uint64_t expected, int pe) {
  require(pe >= 0 && pe < state.pes, "an atomic on an unknown PE");
  require_symmetric(word, size);
  const auto apply = [&]<class Bits>(Bits old) -> std::uint64_t {
    const std::atomic_ref there(*reinterpret_cast<Bits*>(heap_of(pe) + offset_of(word)));
    if (kind != 'c')
      return kind == 'a' ? there.fetch_add(Bits(value)) : there.exchange(Bits(value));
    return there.compare_exchange_strong(old, Bits(value)), old;
  };
  return size == 8 ? apply(expected) : apply(static_cast<std::uint32_t>(expected));
}

EXPORT void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) {
  *major = 3, *minor = setting("DOUBLE_MINOR_VERSION", 4), *patch = 5;
}

EXPORT int nvshmemx_init_status() { return state.status; }
EXPORT int nvshmem_my_pe() { return state.pe; }
EXPORT int nvshmem_n_pes() { return state.pes; }

EXPORT int nvshmem_team_n_pes(int team) {
  return *static_cast<volatile int*>(state.team_pool + team);
}

EXPORT int nvshmemx_get_uniqueid(char* id) {
  latch_options();
  const int file = ::memfd_create("double", MFD_CLOEXEC);
  require(file >= 0 && ::ftruncate(file, kStride * (kMostRanks + 1)) == 0, "no memfd");
  std::snprintf(id + 4, 124, "/proc/%d/fd/%d", ::getpid(), file);
  return 0;
}

EXPORT int nvshmemx_set_attr_uniqueid_args(int rank, int ranks, const char* id, Attributes* to) {
  return to->id = id, to->rank = rank, to->ranks = ranks, 0;
}

EXPORT int nvshmemx_hostlib_init_attr(unsigned flags, const Attributes* attributes) {
  require(flags == 8 && attributes->version == 0x10090 &&
              attributes->arguments_version == 0x10080 && attributes->id_version == 0x10018,
          "the init attributes are malformed");
  note("init");
  latch_options();
  if (state.references++ > 0) return 0;  // Whatever the attributes say.
  while (setting("DOUBLE_BOOTSTRAP_HANGS")) ::pause();
  const int file = ::open(attributes->id + 4, O_RDWR | O_CLOEXEC);
  require(file >= 0, "the unique id is not from nvshmemx_get_uniqueid");
  state.file = static_cast<char*>(
      ::mmap(nullptr, kStride * (kMostRanks + 1), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  ::close(file);
  state.pe = attributes->rank, state.pes = attributes->ranks;
  state.teams[kWorld] = {state.pe, state.pes};
  shared(kWorld).members[state.pe] = state.pe;
  host_barrier({'i'});
  state.status = kBootstrapped;
  if (setting("DOUBLE_DEVICE_SETUP_FAILS")) return 0;
  require_context();
  if (has_network_peers() && !state.has_transport) return 0;  // topo.cpp: a peer is unreachable.
  require(!state.has_multicast || !setting("DOUBLE_ONE_CARD") || state.pes == 1,
          "a multicast object could not be bound to the same GPU twice");
  state.own_use = own_use();
  grow(state.own_use + (is_fixed() ? setting("NVSHMEM_SYMMETRIC_SIZE", 1 << 30) : 0));
  start_proxy();
  state.status = setting("DOUBLE_ONE_CARD") ? kLimited : kReady;
  // The proxy and the teams come after that status, and init.cu drops their errors.
  if (setting("DOUBLE_TEAM_SETUP_FAILS")) return 0;
  static int sizes[kPredefinedTeams];
  state.team_pool = sizes;
  std::ranges::fill(sizes, state.pes);
  state.teams_taken = 0;
  take_teams(kPredefinedTeams, 3);
  add_communicators(kPredefinedTeams);
  return 0;
}

EXPORT void nvshmemx_hostlib_finalize() {
  const Entry entry;
  note("finalize");
  if (--state.references > 0) return;
  synchronize_device();
  host_barrier({'e'});
  require_no_nccl_in_graphs();
  add_communicators(-state.communicators);
  forget_nvshmem_in_modules();
  state.team_pool = nullptr;
  state.proxy = {};
  take_device_memory(-static_cast<long>(heap_size()));
  ::munmap(state.file, kStride * (kMostRanks + 1));
  state.file = nullptr, state.status = state.pe = state.pes = 0;
  state.blocks.clear(), state.mappings.clear(), state.teams.clear();
}

EXPORT void* nvshmem_malloc(std::size_t requested) {
  const Entry entry;
  require(requested != 0, "malloc(0) skips the barrier");
  nvshmem_team_n_pes(kWorld);
  const std::size_t size = round_up(requested, kUnit);
  std::size_t offset = state.own_use;
  bool fits = true;
  {
    const std::scoped_lock lock(state.mutex);
    for (const auto& [at, taken] : state.blocks) {
      if (at - offset >= size) break;
      offset = at + taken;
    }
    if (offset + size > heap_size() && (fits = !is_fixed())) grow(size);
    if (fits) state.blocks[offset] = size;
  }
  if (fits) scribble(offset, size, 0xCD), note("malloc", offset, size);
  host_barrier({'m', requested, offset});
  return fits ? heap_of(state.pe) + offset : nullptr;
}

EXPORT void nvshmem_free(void* base) {
  const Entry entry;
  const std::size_t offset = offset_of(base);
  require(state.blocks.contains(offset), "free of an unknown pointer");
  host_barrier({'f', offset});
  scribble(offset, state.blocks[offset], 0xDD);
  note("free", offset, state.blocks[offset]);
  const std::scoped_lock lock(state.mutex);
  if (!setting("DOUBLE_FREE_LEAKS")) state.blocks.erase(offset);
}

EXPORT void* nvshmem_ptr(const void* address, int pe) {
  const Entry entry;
  require(pe >= 0 && pe < state.pes, "nvshmem_ptr of an unknown PE");
  const bool reachable = offset_of(address) < heap_size() && is_mapped(pe);
  return reachable ? heap_of(pe) + offset_of(address) : nullptr;
}

/// Only a number: nothing can be stored through it.
EXPORT std::uintptr_t nvshmemx_mc_ptr(int team, const void* address) {
  const Entry entry;
  require(team == 1 || state.teams.contains(team), "nvshmemx_mc_ptr of an unknown team");
  if (!state.has_multicast || state.pes == 1) return 0;
  return (std::uintptr_t{1} << 60) + kStride * team + offset_of(address);
}

EXPORT int nvshmemx_team_get_uniqueid(std::uint64_t* id) {
  const Entry entry;
  require_own_gpu();
  return *id = (std::uint64_t{std::random_device{}()} << 32) + ::getpid(), 0;
}

EXPORT int nvshmemx_team_init(int* team, const std::uint64_t* config, long mask, int size,
                              int rank) {
  const Entry entry;
  require_own_gpu();
  require(static_cast<int>(config[0]) == 0x20040 && mask == 2, "the team's config is malformed");
  take_teams(3, 1);
  synchronize_device();
  for (*team = kPredefinedTeams;; ++*team) {
    require(*team < kTeamSlots, "the double has no more slots for teams");
    std::uint64_t id = 0;
    if (shared(*team).id.compare_exchange_strong(id, config[1]) || id == config[1]) break;
  }
  shared(*team).members[rank] = state.pe;
  meet(*team, state.teams[*team] = {rank, size}, {'t', static_cast<std::size_t>(size)});
  set_up_multicast(*team);
  add_communicators(1);
  return note("create_team", size), setting("DOUBLE_TEAM_FAILS");
}

EXPORT void nvshmem_team_destroy(int team) {
  const Entry entry;
  require(team != kWorld && state.teams.contains(team), "this team cannot be destroyed");
  synchronize_device();
  require_sound_barrier(team);
  require_no_nccl_in_graphs();
  meet(team, state.teams[team], {'d'});
  note("destroy_team", state.teams[team].size);
  state.teams.erase(team);
}

EXPORT void nvshmemx_putmem_on_stream(char* to, const char* from, std::size_t size, int pe,
                                      void* stream) {
  const Entry entry;
  enqueue(stream, [=] { device_put(to, from, size, pe); });
}

EXPORT void nvshmemx_getmem_on_stream(char* to, const char* from, std::size_t size, int pe,
                                      void* stream) {
  const Entry entry;
  enqueue(stream, [=] { device_get(to, from, size, pe); });
}

/// sync.cpp: with network peers, only a store to a mapped one goes there directly.
EXPORT void nvshmemx_signal_op_on_stream(char* word, std::uint64_t value, int op, int pe,
                                         void* stream) {
  const Entry entry;
  require(pe >= 0 && pe < state.pes && (op == 9 || op == 10), "a signal's PE or op is unknown");
  enqueue(stream, [=] {
    require_symmetric(word, sizeof value);
    char* there = heap_of(pe) + offset_of(word);
    if (op == 9 ? is_mapped(pe) : !has_network_peers()) return apply_signal(there, value, op);
    const auto* bytes = reinterpret_cast<const char*>(&value);
    const std::scoped_lock lock(state.mutex);
    state.in_flight.push_back({there, {bytes, bytes + sizeof value}, op});
  });
}

/// init.cu: it looks up two globals, registers the module, fills it in, and waits for the device.
EXPORT int nvshmemx_cumodule_init(void* handle) {
  const Entry entry;
  LinkedModule* module = as_linked(handle);
  if (!module || !module->has_symbol("nvshmemi_device_lib_version_d") ||
      !module->has_symbol("nvshmemi_device_state_d") || setting("DOUBLE_MODULE_IS_NEWER")) {
    return 7;
  }
  ++module->registrations;
  module->has_state = true;
  synchronize_device();
  return note("init_module"), 0;
}

EXPORT int nvshmemx_cumodule_finalize(void* handle) {
  const Entry entry;
  LinkedModule* module = as_linked(handle);
  if (!module || module->registrations == 0) return 1;
  --module->registrations;
  return note("finalize_module"), 0;
}

EXPORT void nvshmemx_quiet_on_stream(void* stream) {
  const Entry entry;
  enqueue(stream, deliver);
}

EXPORT void nvshmemx_int32_wait_until_on_stream(int* word, int compare, int value, void* stream) {
  const Entry entry;
  require_own_gpu();
  require(compare == 5, "the double only knows NVSHMEM_CMP_GE");
  enqueue(stream, [=] {
    require_symmetric(word, sizeof(int));
    while (std::atomic_ref(*word) < value) ::usleep(100);
  });
}

EXPORT int nvshmemx_barrier_on_stream(int team, void* stream) {
  return collective("barrier", team, {}, stream, [](Membership, int, std::ptrdiff_t) {});
}

EXPORT int nvshmemx_broadcastmem_on_stream(int team, char* to, const char* from, std::size_t size,
                                           int root, void* stream) {
  require(root >= 0 && root < state.teams[team].size, "the root is not in the team");
  return collective("broadcast", team, {offset_of(to), offset_of(from), size, std::size_t(root)},
                    stream, [=](Membership self, int, std::ptrdiff_t shift) {
                      if (self.rank == root) copy(to, from, size, shift);
                    });
}

EXPORT int nvshmemx_fcollectmem_on_stream(int team, char* to, const char* from, std::size_t size,
                                          void* stream) {
  require_apart(team, to, from, size, false);
  return collective("fcollect", team, {offset_of(to), offset_of(from), size}, stream,
                    [=](Membership self, int, std::ptrdiff_t shift) {
                      copy(to + self.rank * size, from, size, shift);
                    });
}

EXPORT int nvshmemx_alltoallmem_on_stream(int team, char* to, const char* from, std::size_t size,
                                          void* stream) {
  require_apart(team, to, from, size, true);
  return collective("alltoall", team, {offset_of(to), offset_of(from), size}, stream,
                    [=](Membership self, int rank, std::ptrdiff_t shift) {
                      copy(to + self.rank * size, from + rank * size, size, shift);
                    });
}

/// The collective calls so far, a line each: a name and two numbers.
EXPORT const char* double_log() { return state.log.c_str(); }

EXPORT long double_nvshmem_calls() { return state.calls; }

EXPORT long double_held_bytes() {
  const std::scoped_lock lock(state.mutex);
  long held = 0;
  for (const auto& [offset, size] : state.blocks) held += size;
  return held;
}

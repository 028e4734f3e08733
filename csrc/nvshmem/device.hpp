// What symmem holds on a GPU apart from NVSHMEM, and the driver calls that use it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/bytes.hpp"
#include "core/caller.hpp"
#include "nvshmem/faults.hpp"
#include "nvshmem/libraries.hpp"

namespace symmem::nvshmem {

inline Address address_of(const void* pointer) noexcept {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

inline std::byte* pointer_to(Address address) noexcept {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Converts a timeout for a kernel, and caps it so that an infinite one does not overflow.
inline std::uint64_t in_nanoseconds(Seconds timeout) noexcept {
  return static_cast<std::uint64_t>(std::min(timeout.count() * 1e9, 1e18));
}

enum class Kernel : std::uint8_t {
  signal,
  update,
  wait_until,
  collective,
  local_step,
  rows,
  rows_step
};

/// A CUDA graph that a stream is being captured into.
struct Capture {
  std::uint64_t id = 0;
  Graph graph = nullptr;
};

/// Methods may be called from any thread, whatever context is current there.
class Device {
 public:
  /// Makes the device's primary context, which is torch's, current on this thread. Meanwhile the
  /// thread's calls do not count against a graph that another thread is capturing. A Scope inside
  /// another makes no driver call.
  class Scope {
   public:
    explicit Scope(const Device& device) noexcept : Scope(device.context_.get()) {}
    explicit Scope(Context context) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    static inline thread_local Context current = nullptr;
    Context outer_;
    bool pushed_ = false;
    int capture_mode_ = kCaptureModeRelaxed;
  };

  /// `image` has the compiled kernels.
  Device(int ordinal, const std::string& image, int ranks_on_card);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device() { faults_->stop_watching(); }

  [[nodiscard]] const std::shared_ptr<Faults>& faults() const noexcept { return faults_; }

  /// Throws if an earlier fault, such as an illegal access, has made the context unusable.
  void check_health() const;

  [[nodiscard]] std::optional<Capture> capture_on(Stream stream) const;

  /// Drops `owned`, on a thread of CUDA's, once the graph and all made from it have been destroyed
  /// and their replays have ended. Its destructor must not call CUDA.
  void keep_with(const Capture& capture, std::shared_ptr<void> owned) const;

  [[nodiscard]] std::size_t free_memory() const;

  /// The end of the physical mapping that includes `address`, or null if the driver will not say.
  [[nodiscard]] const std::byte* end_of_mapping(const void* address) const noexcept;

  /// Waits for every stream.
  void synchronize() const;

  /// `zero` and `upload` are complete on return, and wait for none of the user's streams.
  void zero(std::byte* begin, std::size_t size) const;
  void upload(std::byte* destination, Bytes source) const;

  /// Allocates memory that lasts as long as this object.
  std::byte* allocate(std::size_t size);

  /// These three are ordered on the stream.
  [[nodiscard]] std::byte* allocate(std::size_t size, Stream stream) const;
  void free(std::byte* memory, Stream stream) const noexcept;
  void copy(std::byte* to, const std::byte* from, std::size_t nbytes, Stream stream) const;

  struct Grid {
    unsigned blocks;
    unsigned threads;
  };

  /// Chooses the grid for a collective's kernel that moves `nbytes`.
  [[nodiscard]] Grid grid_for(std::size_t nbytes) const noexcept;

  /// `argument` is the kernel's only parameter.
  void launch(Kernel kernel, Grid grid, void* argument, Stream stream) const;
  void launch(Function function, Grid grid, void** arguments, Stream stream) const;

  /// Loads a module with one kernel, which lasts as long as this object. It may wait for the
  /// device.
  std::pair<Module, Function> load(const std::string& image, const char* name);

  /// Lends an event, which lasts as long as this object; giving it back makes no CUDA call. Record
  /// it before waiting for it, because it may still stand for work in a capture.
  [[nodiscard]] Event take_event();
  /// Returns an event that has never been recorded, so that waiting for it does nothing.
  [[nodiscard]] Event new_event();
  void give_back(Event event) noexcept;

  void record(Event event, Stream stream) const;
  /// Makes the stream's later work wait for the event.
  void wait_for_event(Event event, Stream stream) const;
  [[nodiscard]] bool has_passed(Event event) const;

  /// These two are for a stream that is being captured, and an event that is used outside its
  /// graph. The record also follows the node `earlier`, unless that is null. It is a branch of its
  /// own, so that the stream's next kernel does not wait for it.
  void wait_for_event_at_replay(Event event, Stream stream) const;
  [[nodiscard]] GraphNode record_at_replay(Event event, Stream stream, GraphNode earlier) const;

  /// `fence` puts all streams' later work behind all their earlier work and behind what `between`
  /// queues, and `event` completes when that is done. It needs the driver of CUDA 12.5.
  [[nodiscard]] bool can_fence() const noexcept;
  void fence(Event event, const std::function<void(Stream)>& between) const;

  [[nodiscard]] StatusPage& status_page() const noexcept { return *status_page_; }
  [[nodiscard]] StatusPage* status_page_on_device() const noexcept {
    return status_page_on_device_;
  }

 private:
  struct ReleaseContext {
    int device;
    void operator()(Context context) const noexcept;
  };
  struct Destroy {
    Context context;
    void operator()(Stream stream) const noexcept;
    void operator()(Event event) const noexcept;
    void operator()(Module module) const noexcept;
    void operator()(StatusPage* status_page) const noexcept;
    void operator()(std::byte* memory) const noexcept;
  };
  template <class Resource>
  using Owned = std::unique_ptr<Resource, Destroy>;

  template <class Resource>
  Owned<Resource> own(Resource* resource) const noexcept {
    return {resource, {context_.get()}};
  }

  /// Throws unless the driver's `result` is success. A kernel's report says more than the result.
  void check(int result, const char* doing) const;

  const DriverCalls& cuda_ = driver();
  std::unique_ptr<OpaqueContext, ReleaseContext> context_{nullptr, {}};
  Owned<OpaqueStream> stream_{nullptr, {}};
  Owned<OpaqueModule> module_{nullptr, {}};
  Owned<StatusPage> status_page_{nullptr, {}};
  StatusPage* status_page_on_device_ = nullptr;
  std::shared_ptr<Faults> faults_;
  std::array<Function, static_cast<std::size_t>(Kernel::rows_step) + 1> kernels_{};
  Grid largest_{};

  std::mutex mutex_;  // Guards the rest.
  std::vector<Owned<OpaqueModule>> further_modules_;
  std::vector<Owned<std::byte>> memory_;
  std::vector<Owned<OpaqueEvent>> events_;
  std::vector<Event> spare_events_;
};

}  // namespace symmem::nvshmem

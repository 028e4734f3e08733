// The CUDA driver.
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "double.hpp"

namespace {

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kInvalidDevice = 101, kInvalidImage = 200;
constexpr int kNotFound = 500, kNotReady = 600, kIllegalAddress = 700, kLaunchFailed = 719;
constexpr int kDevices = 8, kGlobalCapture = 0;
// A small GPU, so that a grid is a few threads.
constexpr int kMostThreads = 4;
int multiprocessors() { return int(setting("DOUBLE_MULTIPROCESSORS", 9)); }

std::atomic<int> fault;  ///< Once it is not 0, every call returns it.

class Stream;

/// All streams of a capture add to one list, which is a valid order for their work.
struct Graph {
  /// Each node queues its work on the stream of a replay, as that is launched.
  std::vector<std::function<void(Stream&)>> nodes;
  std::vector<std::shared_ptr<void>> kept;
};

class Stream {
 public:
  Stream() { std::thread(&Stream::serve, this).detach(); }

  void add(Work work) {
    const std::scoped_lock lock(mutex_);
    if (graph) return graph->nodes.push_back([work](Stream& replay) { replay.add(work); });
    queue_.push_back(std::move(work));
    ++added_;
    changed_.notify_all();
  }

  std::size_t added() {
    const std::scoped_lock lock(mutex_);
    return added_;
  }

  bool has_done(std::size_t count) {
    const std::scoped_lock lock(mutex_);
    return done_ >= count;
  }

  void wait_for(std::size_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= count || fault == kLaunchFailed; });
  }

  void wake() {
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
  }

  Graph* graph = nullptr;  ///< While it is being captured.

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);; ++done_, changed_.notify_all()) {
      changed_.wait(lock, [&] { return !queue_.empty() && fault != kLaunchFailed; });
      const Work work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> queue_;
  std::size_t added_ = 0, done_ = 0;
};

struct Event {
  std::vector<std::pair<Stream*, std::size_t>> ends;
  Graph* graph = nullptr;  ///< If it was recorded in a capture.

  void wait() const {
    for (const auto& [stream, count] : ends) stream->wait_for(count);
  }
};

std::mutex streams_mutex;
auto& streams = *new std::vector<Stream*>;  // Never destroyed: their threads outlive main.
auto& last_context_wait = *new Event;       // It holds up streams that are made later too.

std::atomic<long> last_blocks;
std::atomic<long> calls, resources, retained, captures, used_memory, synchronizations, launches;
thread_local int contexts = 0;
thread_local bool in_destructor = false;
thread_local int capture_mode = kGlobalCapture;

Stream* new_stream() {
  const std::scoped_lock lock(streams_mutex);
  Stream* stream = streams.emplace_back(new Stream);
  stream->add([event = last_context_wait] { event.wait(); });
  return stream;
}

/// With DOUBLE_ONE_QUEUE, no work overtakes earlier work of any stream. That is the worst that
/// CUDA_DEVICE_MAX_CONNECTIONS=1 or the lazy loading of a kernel can do.
Stream& stream_of(void* handle) {
  static Stream* const legacy = new_stream();
  return handle && !setting("DOUBLE_ONE_QUEUE") ? *static_cast<Stream*>(handle) : *legacy;
}

Event all_streams() {
  require_no_capture();
  const std::scoped_lock lock(streams_mutex);
  Event event;
  for (Stream* stream : streams) event.ends.emplace_back(stream, stream->added());
  return event;
}

long total_memory() { return setting("DOUBLE_MEMORY_MIB", 4096) << 20; }

/// Opens each call that needs a context. A fault is sticky.
int enter() {
  ++calls;
  require_context();
  return fault;
}

/// Likewise, for the calls that CUDA forbids to all threads during a capture, unless they opt out.
int enter_unsafe() {
  require(captures == 0 || capture_mode != kGlobalCapture, "an unsafe call spoiled a capture");
  return enter();
}

template <class Handle>
int create(Handle* handle, Handle value) {
  ++resources;
  *handle = value;
  return 0;
}

int destroy(void* memory = nullptr) {
  enter();
  require(resources-- > 0, "something was destroyed twice");
  std::free(memory);
  return 0;
}

}  // namespace

void require_context() { require(contexts > 0 && retained > 0, "no CUDA context is current"); }
void enqueue(void* stream, Work work) { stream_of(stream).add(std::move(work)); }
bool is_capturing(void* stream) { return stream_of(stream).graph != nullptr; }
void require_no_capture() { require(captures == 0, "the device was synchronized in a capture"); }
bool is_faulted() { return fault != 0; }

void stop_device() {
  fault = kLaunchFailed;
  const std::scoped_lock lock(streams_mutex);
  for (Stream* stream : streams) stream->wake();
}

void synchronize_device() { all_streams().wait(); }

void keep_in_graph(void* stream, std::shared_ptr<void> owned) {
  stream_of(stream).graph->kept.push_back(std::move(owned));
}

void run_on_private_stream(const Work& work) {
  std::unique_lock lock(streams_mutex);
  const Event event = last_context_wait;
  lock.unlock();
  event.wait();
  work();
}

bool take_device_memory(long bytes) {
  if (used_memory + bytes > total_memory()) return false;
  used_memory += bytes;
  return true;
}

EXPORT int cuInit(unsigned flags) { return flags == 0 ? 0 : kInvalidValue; }
EXPORT int cuDriverGetVersion(int* version) { return *version = 13000, 0; }

EXPORT int cuGetErrorName(int error, const char** name) {
  *name = error == kIllegalAddress ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
  return *name ? 0 : kInvalidValue;
}

EXPORT int cuDeviceGet(int* device, int ordinal) {
  const int devices = only_visible_card() < 0 ? kDevices : 1;
  return *device = ordinal, ordinal >= 0 && ordinal < devices ? 0 : kInvalidDevice;
}

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case 16:
      return *value = multiprocessors(), 0;
    case 75:
      return *value = 9, 0;
    case 76:
      return *value = 0, 0;
    case 102:
      return *value = 1, 0;
    case 110:
      return *value = !setting("DOUBLE_NO_GPUDIRECT"), 0;
    default:
      return kInvalidValue;
  }
}

EXPORT int cuDeviceGetName(char* name, int size, int) {
  return std::snprintf(name, size, "Double"), 0;
}

EXPORT int cuDeviceGetPCIBusId(char* id, int size, int device) {
  return std::snprintf(id, size, "0000:%02x:00.0", std::max(device, only_visible_card())), 0;
}

EXPORT int cuDeviceGetByPCIBusId(int* device, const char* id) {
  const int card = card_at(id), only = only_visible_card();
  if (card < 0 || (only >= 0 && card != only)) return kInvalidDevice;
  return *device = only < 0 ? card : 0, 0;
}

EXPORT int cuDeviceGetP2PAttribute(int* value, int attribute, int from, int to) {
  if (attribute != 3 || from == to) return from == to ? kInvalidDevice : kInvalidValue;
  return *value = !setting("DOUBLE_NO_PEER_ATOMICS"), 0;
}

EXPORT int cuDeviceTotalMem_v2(std::size_t* bytes, int) { return *bytes = total_memory(), 0; }

EXPORT int cuDevicePrimaryCtxRetain(void** context, int) {
  ++retained;
  return create<void*>(context, &retained);
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int) {
  require(retained-- > 0, "the primary context was released too often");
  return --resources, 0;
}

EXPORT int cuCtxPushCurrent_v2(void* context) {
  require(!in_destructor, "a user object's destructor called CUDA");
  require(context == &retained, "an unknown context was pushed");
  return ++calls, ++contexts, 0;
}

EXPORT int cuCtxPopCurrent_v2(void**) {
  require(contexts-- > 0, "no context to pop");
  return 0;
}

EXPORT int cuCtxSynchronize() {
  if (const int error = enter()) return error;
  ++synchronizations;
  return synchronize_device(), fault;
}

EXPORT int cuThreadExchangeStreamCaptureMode(int* mode) {
  return std::swap(*mode, capture_mode), 0;
}

EXPORT int cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  *total = total_memory();
  *free = *total - used_memory;
  return enter();
}

EXPORT int cuMemGetAddressRange_v2(std::uintptr_t* base, std::size_t* size, std::uintptr_t at) {
  if (const int error = enter()) return error;
  return find_mapping(at, base, size) ? 0 : kNotFound;
}

EXPORT int cuMemAlloc_v2(void** memory, std::size_t size) {
  if (const int error = enter_unsafe()) return error;
  if (used_memory + static_cast<long>(size) > total_memory()) return kOutOfMemory;
  return create(memory, std::memset(std::aligned_alloc(256, (size + 255) / 256 * 256), 0xCD, size));
}

EXPORT int cuMemFree_v2(void* memory) { return synchronize_device(), destroy(memory); }

// A graph's copy of these would allocate and free at each replay.
EXPORT int cuMemAllocAsync(void** memory, std::size_t size, void* stream) {
  if (const int error = enter()) return error;
  if (used_memory + static_cast<long>(size) > total_memory()) return kOutOfMemory;
  create(memory, std::malloc(size));
  if (is_capturing(stream)) keep_in_graph(stream, {*memory, std::free});
  return 0;
}

EXPORT int cuMemFreeAsync(void* memory, void* stream) {
  if (!is_capturing(stream)) enqueue(stream, [=] { std::free(memory); });
  return destroy();
}

EXPORT int cuMemHostAlloc(void** memory, std::size_t size, unsigned flags) {
  require(flags == 2, "host memory that a kernel uses must be mapped");
  return cuMemAlloc_v2(memory, size);
}

EXPORT int cuMemFreeHost(void* memory) { return cuMemFree_v2(memory); }
EXPORT int cuMemHostGetDevicePointer_v2(void** to, void* host, unsigned) {
  return *to = host, enter();
}

EXPORT int cuMemsetD8Async(void* to, unsigned char value, std::size_t size, void* stream) {
  if (const int error = enter()) return error;
  enqueue(stream, [=] { require_live(to, size), std::memset(to, value, size); });
  return 0;
}

EXPORT int cuMemcpyHtoDAsync_v2(void* to, const void* from, std::size_t size, void* stream) {
  if (const int error = enter()) return error;
  enqueue(stream, [=] { std::memcpy(to, from, size); });
  return 0;
}

EXPORT int cuMemcpyDtoDAsync_v2(char* to, const char* from, std::size_t size, void* stream) {
  if (const int error = enter()) return error;
  require(to + size <= from || from + size <= to, "a copy's two sides overlap");
  enqueue(stream,
          [=] { require_live(to, size), require_live(from, size), std::memcpy(to, from, size); });
  return 0;
}

EXPORT int cuStreamCreate(void** stream, unsigned flags) {
  require(flags == 1, "a blocking stream would wait for the user's default stream");
  return enter(), create<void*>(stream, new_stream());
}

EXPORT int cuStreamDestroy_v2(void*) { return destroy(); }

EXPORT int cuStreamQuery(void* stream) {
  if (const int error = enter_unsafe()) return error;
  return stream_of(stream).has_done(stream_of(stream).added()) ? 0 : kNotReady;
}

EXPORT int cuStreamSynchronize(void* stream) {
  if (const int error = enter_unsafe()) return error;
  require(!is_capturing(stream), "a stream was synchronized while it was being captured");
  ++synchronizations;
  return stream_of(stream).wait_for(stream_of(stream).added()), fault;
}

EXPORT int cuStreamGetCaptureInfo_v2(void* stream, int* status, std::uintptr_t* id, Graph** graph,
                                     const void** nodes, std::size_t* count) {
  if (nodes) *nodes = &calls, *count = 1;  // The graph is a list, so its nodes need no names.
  *graph = stream_of(stream).graph;
  *id = reinterpret_cast<std::uintptr_t>(*graph);  // No graph's address is reused.
  return *status = *graph != nullptr, enter();
}

using UserObject = std::shared_ptr<void>;

EXPORT int cuUserObjectCreate(UserObject** object, void* owned, void (*destructor)(void*),
                              unsigned references, unsigned flags) {
  if (references != 1 || flags != 1) return kInvalidValue;
  *object = new UserObject(owned, [destructor](void* pointer) {
    std::thread([=] {
      in_destructor = true;
      destructor(pointer);
    }).join();
  });
  return enter();
}

EXPORT int cuGraphRetainUserObject(Graph* graph, UserObject* object, unsigned count,
                                   unsigned flags) {
  if (!graph || count != 1 || flags != 0) return kInvalidValue;
  return graph->kept.push_back(*object), enter();
}

EXPORT int cuUserObjectRelease(UserObject* object, unsigned) { return delete object, enter(); }

EXPORT int cuEventCreate(Event** event, unsigned) { return enter(), create(event, new Event); }
EXPORT int cuEventDestroy_v2(Event* event) { return delete event, destroy(); }

EXPORT int cuEventRecord(Event* event, void* handle) {
  Stream& stream = stream_of(handle);
  *event = {{{&stream, stream.added()}}, stream.graph};
  return enter();
}

EXPORT int cuEventQuery(Event* event) {
  if (const int error = enter_unsafe()) return error;
  require(!event->graph, "an event in a capture was queried");
  for (const auto& [stream, count] : event->ends) {
    if (!stream->has_done(count)) return kNotReady;
  }
  return 0;
}

EXPORT int cuStreamWaitEvent(void* handle, Event* event, unsigned flags) {
  Stream& stream = stream_of(handle);
  if (flags == 1) {  // A node that waits for whatever the event stands for when it is launched.
    require(stream.graph && !event->graph, "only a capture can wait for an external event");
    stream.graph->nodes.push_back(
        [event](Stream& replay) { replay.add([copy = *event] { copy.wait(); }); });
  } else if (event->graph) {  // The stream joins the capture.
    require(event->ends[0].first->graph == event->graph,
            "an event from an ended capture was waited for");
    require(!stream.graph || stream.graph == event->graph, "two captures were merged");
    stream.graph = event->graph;
  } else {
    require(!stream.graph, "a capture cannot wait for an event from outside it");
    stream.add([copy = *event] { copy.wait(); });
  }
  return enter();
}

EXPORT int cuGraphAddEventRecordNode(void** node, Graph* graph, const void*, std::size_t before,
                                     Event* event) {
  require(before != 0, "a node that follows nothing records its event at once");
  graph->nodes.push_back([event](Stream& replay) { *event = {{{&replay, replay.added()}}}; });
  return *node = graph, enter();
}

EXPORT int cuCtxRecordEvent(void*, Event* event) { return *event = all_streams(), enter(); }

EXPORT int cuCtxWaitEvent(void*, Event* event) {
  require_no_capture();
  const std::scoped_lock lock(streams_mutex);
  last_context_wait = *event;
  for (Stream* stream : streams) stream->add([copy = *event] { copy.wait(); });
  return enter();
}

EXPORT int cuModuleLoadData(void** module, const char* image) {
  if (const int error = enter_unsafe()) return error;
  if (LinkedModule* linked = load_linked(image)) return create<void*>(module, linked);
  return is_compiled_kernel(image) ? create<void*>(module, &calls) : kInvalidImage;
}

EXPORT int cuModuleUnload(void* module) {
  const LinkedModule* linked = as_linked(module);
  require(!linked || linked->registrations == 0, "NVSHMEM will write to an unloaded module");
  return synchronize_device(), destroy();
}

EXPORT int cuModuleGetFunction(const void** function, void* module, const char* name) {
  LinkedModule* linked = as_linked(module);
  *function = linked ? static_cast<const void*>(find_linked(*linked, name)) : find_kernel(name);
  return *function ? enter() : kNotFound;
}

EXPORT int cuFuncGetAttribute(int* value, int attribute, void*) {
  return *value = kMostThreads, attribute == 0 ? enter() : kInvalidValue;
}

EXPORT int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                          void* stream, void** arguments, void** extra) {
  if (const int error = enter()) return error;
  const bool flat = grid_y * grid_z * block_y * block_z == 1;
  if (!flat || grid_x == 0 || block_x == 0 || block_x > 1024 || extra) return kInvalidValue;
  const LinkedModule::Function* linked = as_linked_function(function);
  require(linked || grid_x <= unsigned(multiprocessors()),
          "blocks that wait for each other must fit on the GPU");
  require(!linked || linked->module->has_state ||
              !linked->module->has_symbol("nvshmemi_device_state_d"),
          "a kernel called NVSHMEM from a module that was not initialized");
  ++launches, last_blocks = grid_x;
  const Kernel* kernel = linked ? linked->kernel : static_cast<const Kernel*>(function);
  enqueue(stream, kernel->bind(grid_x, block_x, arguments));
  if (setting("CUDA_LAUNCH_BLOCKING")) stream_of(stream).wait_for(stream_of(stream).added());
  return 0;
}

// What the tests do in torch's place.

EXPORT long double_driver_calls() { return calls; }
EXPORT long double_resources() { return resources; }
EXPORT long double_synchronizations() { return synchronizations; }
EXPORT long double_launches() { return launches; }
EXPORT long double_last_blocks() { return last_blocks; }
EXPORT long double_free_memory() { return total_memory() - used_memory; }
EXPORT long double_take_memory(long bytes) { return take_device_memory(bytes); }
EXPORT long double_fault() { return fault = kIllegalAddress; }
EXPORT long double_synchronize() { return synchronize_device(), fault; }
EXPORT void* double_new_stream() { return new_stream(); }
EXPORT long double_is_capturing(void* stream) { return is_capturing(stream); }

EXPORT long double_catch_up(void* stream) {
  return stream_of(stream).wait_for(stream_of(stream).added()), fault;
}

EXPORT long double_delay(void* stream, long microseconds) {
  return enqueue(stream, [=] { ::usleep(microseconds); }), 0;
}

/// Keeps the stream busy until the result is given to double_release.
EXPORT void* double_hold(void* stream) {
  auto* const release = new std::promise<void>;
  enqueue(stream, [released = release->get_future().share()] { released.wait(); });
  return release;
}

EXPORT long double_release(std::promise<void>* release) {
  release->set_value();
  delete release;
  return 0;
}

EXPORT long double_fill(void* stream, void* to, long value, long size) {
  return enqueue(stream, [=] { require_live(to, size), std::memset(to, value, size); }), 0;
}

EXPORT void* double_begin_capture(void* stream) {
  return ++captures, stream_of(stream).graph = new Graph;
}

EXPORT long double_end_capture(Graph* graph) {
  const std::scoped_lock lock(streams_mutex);
  for (Stream* stream : streams) {
    if (stream->graph == graph) stream->graph = nullptr;
  }
  return --captures;
}

/// A replay keeps what its graph keeps.
EXPORT long double_replay(void* stream, const Graph* graph) {
  for (const auto& node : graph->nodes) node(stream_of(stream));
  enqueue(stream, [kept = std::make_shared<decltype(graph->kept)>(graph->kept)] { kept->clear(); });
  return 0;
}

EXPORT long double_destroy_graph(Graph* graph) { return *graph = {}, 0; }

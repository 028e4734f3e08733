#include "nvshmem/device.hpp"

#include <algorithm>
#include <new>
#include <utility>

namespace symmem::nvshmem {

namespace {

constexpr const char* kLoading = "loading symmem's kernels";

/// With eight loads in flight for each thread, this many blocks have 1.5 MiB on the links at once.
constexpr int kMostBlocks = 24;

/// The kernels' symbols, in the order of the enum Kernel.
constexpr std::array kKernelNames{"symmem_signal",     "symmem_update",     "symmem_wait_until",
                                  "symmem_collective", "symmem_local_step", "symmem_rows",
                                  "symmem_rows_step"};

}  // namespace

// If the push fails, so do the calls that follow, and they report it.
Device::Scope::Scope(Context context) noexcept : outer_(std::exchange(current, context)) {
  if (outer_ == context) return;
  pushed_ = driver().push_context(context) == 0;
  driver().exchange_capture_mode(&capture_mode_);
}

Device::Scope::~Scope() {
  if (std::exchange(current, outer_) == outer_) return;
  driver().exchange_capture_mode(&capture_mode_);
  if (Context popped = nullptr; pushed_) driver().pop_context(&popped);
}

void Device::ReleaseContext::operator()(Context /*context*/) const noexcept {
  driver().release_context(device);
}

void Device::Destroy::operator()(Stream stream) const noexcept {
  const Scope scope(context);
  driver().destroy_stream(stream);
}

void Device::Destroy::operator()(Event event) const noexcept {
  const Scope scope(context);
  driver().destroy_event(event);
}

void Device::Destroy::operator()(Module module) const noexcept {
  const Scope scope(context);
  driver().unload_module(module);
}

void Device::Destroy::operator()(StatusPage* status_page) const noexcept {
  const Scope scope(context);
  driver().free_host(status_page);
}

void Device::Destroy::operator()(std::byte* memory) const noexcept {
  const Scope scope(context);
  driver().free(address_of(memory));
}

Device::Device(int ordinal, const std::string& image, int ranks_on_card) {
  int device = 0;
  Context context = nullptr;
  check(cuda_.device(&device, ordinal), "looking for the device");
  check(cuda_.retain_context(&context, device), "opening the device's context");
  context_ = {context, {device}};
  const Scope scope(*this);

  Stream stream = nullptr;
  check(cuda_.create_stream(&stream, kStreamNonBlocking), "creating a stream");
  stream_ = own(stream);

  // Load the kernels now: loading may wait for the device, which may later be waiting for a peer.
  Module module = nullptr;
  check(cuda_.load_module(&module, image.c_str()), kLoading);
  module_ = own(module);
  int threads = INT32_MAX;
  for (std::size_t index = 0; index < kernels_.size(); ++index) {
    int most = 0;
    check(cuda_.function(&kernels_.at(index), module, kKernelNames.at(index)), kLoading);
    check(cuda_.function_attribute(&most, kMostThreadsInBlock, kernels_.at(index)), kLoading);
    threads = std::min(threads, most);
  }
  // A collective's blocks wait for each other, so all must fit on the device at once, beside the
  // program's own kernels, and those of other ranks under MPS.
  const int blocks = std::clamp(
      describe_device(ordinal).multiprocessors / std::max(3, ranks_on_card), 1, kMostBlocks);
  largest_ = {static_cast<unsigned>(blocks), static_cast<unsigned>(threads)};

  void* page = nullptr;
  Address mapped = 0;
  check(cuda_.allocate_host(&page, sizeof(StatusPage), kHostMemoryMapped), "pinning host memory");
  status_page_ = own(new (page) StatusPage{});
  check(cuda_.host_on_device(&mapped, page, 0), "mapping host memory");
  status_page_on_device_ = reinterpret_cast<StatusPage*>(pointer_to(mapped));
  faults_ = Faults::watch(*status_page_);
}

void Device::check(int result, const char* doing) const {
  if (result != 0 && faults_) faults_->check();
  nvshmem::check(result, doing);
}

void Device::check_health() const {
  const Scope scope(*this);
  const int result = cuda_.query_stream(stream_.get());
  if (result != kNotReady) check(result, "running earlier work on the device");
}

std::optional<Capture> Device::capture_on(Stream stream) const {
  const Scope scope(*this);
  int status = kNotCapturing;
  Capture capture;
  const int result =
      cuda_.capture_info(stream, &status, &capture.id, &capture.graph, nullptr, nullptr);
  // The legacy default stream gives this result while a blocking stream is being captured.
  if (result == kCaptureImplicit) return Capture{};
  check(result, "examining the current stream");
  return status == kNotCapturing ? std::nullopt : std::optional(capture);
}

void Device::keep_with(const Capture& capture, std::shared_ptr<void> owned) const {
  constexpr const char* kDoing = "tying memory to the graph that is being captured";
  using Box = std::shared_ptr<void>;
  const Scope scope(*this);
  auto box = std::make_unique<Box>(std::move(owned));
  UserObject object = nullptr;
  check(cuda_.create_user_object(
            &object, box.get(), [](void* kept) { delete static_cast<Box*>(kept); }, 1,
            kDestructorIsAsynchronous),
        kDoing);
  std::ignore = box.release();
  const int result = cuda_.retain_in_graph(capture.graph, object, 1, 0);
  cuda_.release_user_object(object, 1);
  check(result, kDoing);
}

std::size_t Device::free_memory() const {
  const Scope scope(*this);
  std::size_t free = 0;
  std::size_t total = 0;
  check(cuda_.memory_info(&free, &total), "measuring free memory");
  return free;
}

const std::byte* Device::end_of_mapping(const void* address) const noexcept {
  const Scope scope(*this);
  Address base = 0;
  std::size_t size = 0;
  if (cuda_.address_range(&base, &size, address_of(address)) != 0) return nullptr;
  return pointer_to(base + size);
}

void Device::synchronize() const {
  const Scope scope(*this);
  check(cuda_.synchronize_context(), "waiting for the device");
}

void Device::zero(std::byte* begin, std::size_t size) const {
  if (size == 0) return;
  const Scope scope(*this);
  check(cuda_.set_bytes(address_of(begin), 0, size, stream_.get()), "clearing a signal pad");
  check(cuda_.synchronize_stream(stream_.get()), "clearing a signal pad");
}

void Device::upload(std::byte* destination, Bytes source) const {
  const Scope scope(*this);
  check(cuda_.upload(address_of(destination), source.data(), source.size(), stream_.get()),
        "copying pointers to the device");
  check(cuda_.synchronize_stream(stream_.get()), "copying pointers to the device");
}

std::byte* Device::allocate(std::size_t size) {
  const Scope scope(*this);
  Address address = 0;
  check(cuda_.allocate(&address, size), "allocating arrays of pointers");
  Owned<std::byte> memory = own(pointer_to(address));
  const std::scoped_lock lock(mutex_);
  return memory_.emplace_back(std::move(memory)).get();
}

std::byte* Device::allocate(std::size_t size, Stream stream) const {
  const Scope scope(*this);
  Address address = 0;
  check(cuda_.allocate_on_stream(&address, size, stream), "allocating a copy of an operand");
  return pointer_to(address);
}

void Device::free(std::byte* memory, Stream stream) const noexcept {
  const Scope scope(*this);
  cuda_.free_on_stream(address_of(memory), stream);
}

void Device::copy(std::byte* to, const std::byte* from, std::size_t nbytes, Stream stream) const {
  if (nbytes == 0 || to == from) return;
  const Scope scope(*this);
  check(cuda_.copy(address_of(to), address_of(from), nbytes, stream), "copying an operand");
}

Device::Grid Device::grid_for(std::size_t nbytes) const noexcept {
  const std::size_t in_block = std::size_t{32} * largest_.threads;  // Two accesses for each thread.
  const std::size_t blocks = round_up(nbytes, in_block) / in_block;
  return {static_cast<unsigned>(std::clamp<std::size_t>(blocks, 1, largest_.blocks)),
          largest_.threads};
}

void Device::launch(Kernel kernel, Grid grid, void* argument, Stream stream) const {
  launch(kernels_.at(static_cast<std::size_t>(kernel)), grid, &argument, stream);
}

void Device::launch(Function function, Grid grid, void** arguments, Stream stream) const {
  const Scope scope(*this);
  check(
      cuda_.launch(function, grid.blocks, 1, 1, grid.threads, 1, 1, 0, stream, arguments, nullptr),
      "launching a kernel");
}

std::pair<Module, Function> Device::load(const std::string& image, const char* name) {
  const Scope scope(*this);
  Module module = nullptr;
  Function function = nullptr;
  check(cuda_.load_module(&module, image.c_str()), kLoading);
  Owned<OpaqueModule> owned = own(module);
  check(cuda_.function(&function, module, name), kLoading);
  const std::scoped_lock lock(mutex_);
  further_modules_.push_back(std::move(owned));
  return {module, function};
}

Event Device::take_event() {
  if (const std::scoped_lock lock(mutex_); !spare_events_.empty()) {
    Event event = spare_events_.back();
    spare_events_.pop_back();
    return event;
  }
  return new_event();
}

Event Device::new_event() {
  const std::scoped_lock lock(mutex_);
  const Scope scope(*this);
  Event event = nullptr;
  check(cuda_.create_event(&event, kEventWithoutTiming), "creating an event");
  events_.push_back(own(event));
  spare_events_.reserve(events_.capacity());  // With room for all, give_back never allocates.
  return event;
}

void Device::give_back(Event event) noexcept {
  const std::scoped_lock lock(mutex_);
  spare_events_.push_back(event);
}

void Device::record(Event event, Stream stream) const {
  const Scope scope(*this);
  check(cuda_.record_event(event, stream), "ordering two streams");
}

void Device::wait_for_event(Event event, Stream stream) const {
  const Scope scope(*this);
  check(cuda_.wait_for_event(stream, event, 0), "ordering two streams");
}

void Device::wait_for_event_at_replay(Event event, Stream stream) const {
  const Scope scope(*this);
  check(cuda_.wait_for_event(stream, event, kWaitIsExternal), "ordering a graph's replays");
}

GraphNode Device::record_at_replay(Event event, Stream stream, GraphNode earlier) const {
  constexpr const char* kDoing = "ordering a graph's replays";
  const Scope scope(*this);
  int status = kNotCapturing;
  Capture capture;
  const GraphNode* latest = nullptr;
  std::size_t count = 0;
  check(cuda_.capture_info(stream, &status, &capture.id, &capture.graph, &latest, &count), kDoing);
  std::vector<GraphNode> before(latest, latest + count);
  if (earlier) before.push_back(earlier);
  GraphNode node = nullptr;
  check(cuda_.add_record_node(&node, capture.graph, before.data(), before.size(), event), kDoing);
  return node;
}

bool Device::has_passed(Event event) const {
  const Scope scope(*this);
  const int result = cuda_.query_event(event);
  if (result != kNotReady) check(result, "running earlier work on the device");
  return result == 0;
}

bool Device::can_fence() const noexcept {
  return cuda_.record_all_streams && cuda_.all_streams_wait;
}

void Device::fence(Event event, const std::function<void(Stream)>& between) const {
  const Scope scope(*this);
  check(cuda_.record_all_streams(context_.get(), event), "ordering all streams");
  if (between) {
    wait_for_event(event, stream_.get());
    between(stream_.get());
    record(event, stream_.get());
  }
  check(cuda_.all_streams_wait(context_.get(), event), "ordering all streams");
}

}  // namespace symmem::nvshmem

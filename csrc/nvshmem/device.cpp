#include "nvshmem/device.hpp"

#include <new>

namespace symmem::nvshmem {

// If the push fails, so do the calls that follow, and they report it.
Device::Scope::Scope(Context context) noexcept : pushed_(driver().push_context(context) == 0) {
  driver().exchange_capture_mode(&capture_mode_);
}

Device::Scope::~Scope() {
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

Device::Device(int ordinal, const std::string& image, const char* kernel) {
  int device = 0;
  Context context = nullptr;
  check(cuda_.device(&device, ordinal), "looking for the device");
  check(cuda_.retain_context(&context, device), "opening the device's context");
  context_ = {context, {device}};
  const Scope scope(*this);

  Stream stream = nullptr;
  check(cuda_.create_stream(&stream, kStreamNonBlocking), "creating a stream");
  stream_ = own(stream);

  Event event = nullptr;
  check(cuda_.create_event(&event, kEventWithoutTiming), "creating an event");
  mark_ = own(event);

  // Loaded now: loading may wait for the device, where a kernel may later be waiting for a peer.
  Module module = nullptr;
  check(cuda_.load_module(&module, image.c_str()), "loading the signal kernel");
  module_ = own(module);
  check(cuda_.function(&kernel_, module, kernel), "loading the signal kernel");

  void* page = nullptr;
  Address mapped = 0;
  check(cuda_.allocate_host(&page, sizeof(StatusPage), kHostMemoryMapped), "pinning host memory");
  status_page_ = own(new (page) StatusPage{});
  check(cuda_.host_on_device(&mapped, page, 0), "mapping host memory");
  status_page_on_device_ = reinterpret_cast<StatusPage*>(pointer_to(mapped));
}

void Device::check_health() const {
  const Scope scope(*this);
  const int result = cuda_.query_stream(stream_.get());
  if (result != kNotReady) check(result, "running earlier work on the device");
}

bool Device::capturing(Stream stream) const {
  const Scope scope(*this);
  int status = kNotCapturing;
  const int result = cuda_.capture_status(stream, &status);
  // The legacy default stream gives this result while a stream that it synchronizes with is being
  // captured.
  if (result == kCaptureImplicit) return true;
  check(result, "examining the current stream");
  return status != kNotCapturing;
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

void Device::launch(unsigned threads, void* argument, Stream stream) const {
  const Scope scope(*this);
  check(cuda_.launch(kernel_, 1, 1, 1, threads, 1, 1, 0, stream, &argument, nullptr),
        "launching the signal kernel");
}

void Device::follow_mark(Stream stream) const {
  const Scope scope(*this);
  check(cuda_.wait_for_event(stream, mark_.get(), 0), "ordering two streams");
}

void Device::mark(Stream stream) const {
  const Scope scope(*this);
  check(cuda_.record_event(mark_.get(), stream), "ordering two streams");
}

}  // namespace symmem::nvshmem

// What symmem holds on a GPU apart from NVSHMEM, and the driver calls that use it.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/bytes.hpp"
#include "nvshmem/libraries.hpp"
#include "nvshmem/status_page.hpp"

namespace symmem::nvshmem {

inline Address address_of(const void* pointer) noexcept {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

inline std::byte* pointer_to(Address address) noexcept {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Methods may be called from any thread, whatever context is current there.
class Device {
 public:
  /// Makes the device's primary context, which is torch's, current on this thread. Meanwhile the
  /// thread's calls do not count against a graph that another thread is capturing.
  class Scope {
   public:
    explicit Scope(const Device& device) noexcept : Scope(device.context_.get()) {}
    explicit Scope(Context context) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_;
    int capture_mode_ = kCaptureModeRelaxed;
  };

  /// `image` is the compiled kernel, which is called `kernel`.
  Device(int ordinal, const std::string& image, const char* kernel);

  /// Throws if an earlier fault, such as an illegal access, has made the context unusable.
  void check_health() const;

  [[nodiscard]] bool capturing(Stream stream) const;
  [[nodiscard]] std::size_t free_memory() const;

  /// The end of the physical mapping that includes `address`, or null if the driver will not say.
  [[nodiscard]] const std::byte* end_of_mapping(const void* address) const noexcept;

  /// Waits for every stream.
  void synchronize() const;

  /// These two are complete on return, and wait for none of the user's streams.
  void zero(std::byte* begin, std::size_t size) const;
  void upload(std::byte* destination, Bytes source) const;

  /// Memory that lasts as long as this object.
  std::byte* allocate(std::size_t size);

  /// Runs the kernel as one block. `argument` is its only parameter.
  void launch(unsigned threads, void* argument, Stream stream) const;

  /// Makes `stream` wait for the work that was on a stream at the last `mark`.
  void follow_mark(Stream stream) const;
  void mark(Stream stream) const;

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

  const DriverCalls& cuda_ = driver();
  std::unique_ptr<OpaqueContext, ReleaseContext> context_{nullptr, {}};
  Owned<OpaqueStream> stream_{nullptr, {}};
  Owned<OpaqueEvent> mark_{nullptr, {}};
  Owned<OpaqueModule> module_{nullptr, {}};
  Owned<StatusPage> status_page_{nullptr, {}};
  StatusPage* status_page_on_device_ = nullptr;
  Function kernel_ = nullptr;

  std::mutex mutex_;  // Guards memory_.
  std::vector<Owned<std::byte>> memory_;
};

}  // namespace symmem::nvshmem

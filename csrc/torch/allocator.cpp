// symmem as an allocator of torch.distributed._symmetric_memory, for any device type.
//
// torch's C++ interface changes with each release, so this file is compiled on the user's machine,
// by symmem/_torch/build.py. It only adapts: what happens is decided behind the Table.
#include <algorithm>
#include <map>
#include <torch/csrc/distributed/c10d/symm_mem/SymmetricMemory.hpp>
#include <tuple>

#include "torch/allocator/capture.hpp"

namespace symmem::bridge {
namespace {

namespace torch_api = c10d::symmetric_memory;
using capi::HandleInfo;
using capi::Signal;
using capi::Table;

constexpr const char* kName = "SYMMEM";

const char* name_or_null(const std::optional<std::string>& group) {
  return group && !group->empty() ? group->c_str() : nullptr;
}

struct Drop {
  void operator()(const HandleInfo* joined) const noexcept { table->drop(joined); }
};
using OwnedHandleInfo = std::unique_ptr<const HandleInfo, Drop>;

/// This handle keeps its allocation active, as those of torch's own backends do. symmem's does not.
class Handle final : public torch_api::SymmetricMemory {
 public:
  Handle(OwnedHandleInfo joined, c10::DeviceType device_type)
      : joined_(std::move(joined)),
        device_(device_type, static_cast<c10::DeviceIndex>(joined_->device_index)),
        world_ranks_(joined_->world_ranks, joined_->world_ranks + joined_->world_size) {}

  std::vector<void*> get_buffer_ptrs() override { return by_rank(usable().buffers); }
  void** get_buffer_ptrs_dev() override { return usable().buffers_on_device; }
  std::vector<void*> get_signal_pad_ptrs() override { return by_rank(usable_with_pads().pads); }
  void** get_signal_pad_ptrs_dev() override { return usable_with_pads().pads_on_device; }
  bool has_multicast_support() override { return get_multicast_ptr() != nullptr; }
  void* get_multicast_ptr() override {
    void* address = nullptr;
    check(table->multicast(joined_.get(), &address));
    return address;
  }

  std::size_t get_buffer_size() override { return joined_->buffer_size; }
  std::size_t get_offset() override { return joined_->offset; }
  int get_rank() override { return joined_->rank; }
  int get_world_size() override { return joined_->world_size; }
  c10::Device get_device() override { return device_; }
  const std::vector<int>& get_rank_to_global_rank() override { return world_ranks_; }
  bool world_within_direct_access() override {
    const std::vector<void*> buffers = by_rank(joined_->buffers);
    return std::find(buffers.begin(), buffers.end(), nullptr) == buffers.end();
  }

  void barrier(int channel, std::size_t timeout_ms) override {
    check(table->signal(joined_.get(), Signal::barrier, 0, channel, timeout_ms));
  }
  void put_signal(int dst_rank, int channel, std::size_t timeout_ms) override {
    check(table->signal(joined_.get(), Signal::put, dst_rank, channel, timeout_ms));
  }
  void wait_signal(int src_rank, int channel, std::size_t timeout_ms) override {
    check(table->signal(joined_.get(), Signal::wait, src_rank, channel, timeout_ms));
  }

  /// Runs when the last owner lets go. The destructor also waits for weak references.
  void release_resources() override { joined_.reset(); }

 private:
  const HandleInfo& usable(std::size_t pad_size = 0) const {
    check(table->check(joined_.get(), pad_size));
    return *joined_;
  }

  /// torch checks uses of a pad against its present setting, whatever that was at the allocation.
  const HandleInfo& usable_with_pads() const { return usable(torch_api::get_signal_pad_size()); }

  std::vector<void*> by_rank(void* const* pointers) const {
    return {pointers, pointers + joined_->world_size};
  }

  OwnedHandleInfo joined_;
  c10::Device device_;
  std::vector<int> world_ranks_;
};

/// The handles that somebody holds, so that a repeated rendezvous gives the same object, as it does
/// on torch's own backends. The references are weak, and the GIL guards them.
class HeldHandles {
 public:
  c10::intrusive_ptr<Handle> find_or_make(OwnedHandleInfo joined, c10::DeviceType device_type) {
    const py::gil_scoped_acquire gil;
    const Key key{joined->allocation, joined->group, joined->offset};
    if (const auto known = handles_.find(key); known != handles_.end()) {
      if (auto held = known->second.lock()) return held;
    }
    if (handles_.size() >= prune_at_) prune();
    auto made = c10::make_intrusive<Handle>(std::move(joined), device_type);
    handles_.insert_or_assign(key, c10::weak_intrusive_ptr<Handle>(made));
    return made;
  }

 private:
  using Key = std::tuple<std::uint64_t, const void*, std::size_t>;

  void prune() {
    std::erase_if(handles_, [](const auto& entry) { return entry.second.expired(); });
    prune_at_ = 2 * (handles_.size() + 1);
  }

  std::map<Key, c10::weak_intrusive_ptr<Handle>> handles_;
  std::size_t prune_at_ = 0;
};

class Allocator final : public torch_api::SymmetricMemoryAllocator {
 public:
  Allocator(c10::DeviceType device_type, std::string name)
      : device_type_(device_type),
        device_name_(c10::DeviceTypeName(device_type, /*lower_case=*/true)),
        name_(std::move(name)) {}

  void* alloc(std::size_t size, int device_index,
              const std::optional<std::string>& group) override {
    void* data = nullptr;
    check(table->allocate(device_name_.c_str(), device_index, size,
                          torch_api::get_signal_pad_size(), name_or_null(group), &data));
    return data;
  }

  void free(void* data) override { table->release(data); }

  c10::intrusive_ptr<torch_api::SymmetricMemory> rendezvous(
      void* address, const std::optional<std::string>& group) override {
    const HandleInfo* joined = nullptr;
    check(table->rendezvous(address, name_or_null(group), &joined));
    if (!joined) return nullptr;  // torch's ops take this to mean an ordinary tensor.
    return handles_.find_or_make(OwnedHandleInfo(joined), device_type_);
  }

  std::size_t get_alloc_size(void* data) override {
    const std::int64_t size = table->size_at(data);
    TORCH_CHECK(size >= 0, "this process has no symmetric allocation at ", data);
    return static_cast<std::size_t>(size);
  }

  // This is not marked `override`, because older releases of torch lack it.
  virtual bool has_allocation(void* address) {  // NOLINT(*-override)
    return table->size_at(address) >= 0;
  }

  /// Saying yes would promise multicast for every later allocation, so each handle answers instead.
  bool has_multicast_support(int /*device_index*/) override { return false; }

  c10::DeviceType supported_device_type() override { return device_type_; }
  std::string name() override { return name_; }

 private:
  const c10::DeviceType device_type_;
  const std::string device_name_;
  const std::string name_;
  HeldHandles handles_;
};

void register_as(c10::DeviceType device_type, const char* name) {
  torch_api::register_availability(name, c10::make_intrusive<Allocator>(device_type, name));
}

}  // namespace

extern "C" {

/// This must be the first call. It returns false if the table is of another version.
C10_EXPORT bool symmem_bridge_attach(const Table* given) {
  table = given;
  return given->version == Table::kVersion;
}

/// Registers an allocator for a device type, which `set_backend("SYMMEM")` then chooses.
C10_EXPORT void symmem_bridge_register(const char* device_type) {
  register_as(c10::Device(device_type).type(), kName);
}

/// Sets whether the CPU memory that torch allocates on this thread is symmetric.
C10_EXPORT void symmem_bridge_capture(bool wanted) { CapturingAllocator::capture(wanted); }

/// Python passes true as this thread enters a context that captures, and with false as it leaves.
C10_EXPORT void symmem_bridge_follow_sites(bool wanted) { OperatorSites::follow(wanted); }

/// These two have the form of a CUDAPluggableAllocator's functions.
C10_EXPORT void* symmem_bridge_cuda_allocate(std::size_t size, int /*device*/, void* stream) {
  return allocate_captured(/*on_gpu=*/true, size, stream);
}

C10_EXPORT void symmem_bridge_cuda_free(void* data, std::size_t /*size*/, int /*device*/,
                                        void* /*stream*/) {
  table->release(data);
}

/// Makes `set_backend(name)` succeed and change nothing that matters: the name now stands for an
/// allocator of a device type that no tensor has.
C10_EXPORT void symmem_bridge_absorb(const char* name) {
  register_as(c10::DeviceType::OPENGL, name);
}

}  // extern "C"

}  // namespace symmem::bridge

// A stand-in for the CUDA driver, NVML, NVRTC and NVSHMEM's host library, in one shared object.
//
// "Device memory" is host memory, and a stream is a thread. Whatever would end the process, hang or
// corrupt memory with the real libraries ends the process here, with status 255 and a reason.
// Variables that begin with DOUBLE_ choose the machine; functions that begin with double_ are for
// the tests. Nothing here includes the product's declarations of these libraries.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

using Work = std::function<void()>;

inline void require(bool condition, const char* otherwise) {
  if (condition) return;
  std::fprintf(stderr, "double: fatal: %s\n", otherwise);
  ::_exit(255);
}

inline long setting(const char* name, long otherwise = 0) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : otherwise;
}

/// The card at a PCI bus id, or -1.
inline int card_at(const char* bus) {
  unsigned card = 0;
  return std::sscanf(bus, "0000:%02x:00.0", &card) == 1 ? int(card) : -1;
}

/// The one card that CUDA sees, as device 0, or -1 if it sees all. With DOUBLE_CGROUP, NVML may not
/// open the others either.
inline int only_visible_card() { return int(setting("DOUBLE_VISIBLE_CARD", -1)); }

// driver.cpp
void require_context();
void enqueue(void* stream, Work work);
bool is_capturing(void* stream);
/// The graph that `stream` is being captured into holds `owned` until it is destroyed.
void keep_in_graph(void* stream, std::shared_ptr<void> owned);
/// As a kernel on a stream of the library's own, which the host waits for.
void run_on_private_stream(const Work& work);
void require_no_capture();
void synchronize_device();
bool is_faulted();
/// As a trap does: no further work runs, every wait for the device ends, and all calls fail.
void stop_device();
/// Changes the device's free memory, unless there is too little.
bool take_device_memory(long bytes);

// nvshmem.cpp
/// The physical piece of the heap that includes an address.
bool find_mapping(std::uintptr_t address, std::uintptr_t* base, std::size_t* size);
/// Fatal if the range is in a heap, this rank's or a peer's, and not inside one live block.
void require_live(const void* address, std::size_t size);
bool is_in_a_peers_heap(const void* address);
bool has_network_peers();

/// NVSHMEM's device functions. `kind` is 'a' to add, 's' to swap, or 'c' to compare and swap.
std::uint64_t device_atomic(char kind, void* word, std::size_t size, std::uint64_t value,
                            std::uint64_t expected, int pe);
void device_put(char* to, const char* from, std::size_t size, int pe);
void device_get(char* to, const char* from, std::size_t size, int pe);

// kernel.cpp
struct Kernel {
  const char* name;
  Work (*bind)(unsigned blocks, unsigned threads, void** arguments);
};
bool is_compiled_kernel(const char* image);
/// Null if there is no such kernel.
const Kernel* find_kernel(const char* name);

// linked.cpp
/// A module of real machine code, which the double can look into but not run.
struct LinkedModule {
  std::string image;
  int registrations = 0;   ///< With NVSHMEM.
  bool has_state = false;  ///< Whether the running NVSHMEM has filled in its copy of the state.
  struct Function {
    LinkedModule* module;
    const Kernel* kernel;
  } function{};

  [[nodiscard]] bool has_symbol(const std::string& name) const {
    return image.find('\0' + name + '\0') != std::string::npos;
  }
};
/// Null unless the image is an ELF file.
LinkedModule* load_linked(const char* image);
/// Null unless these are handles from `load_linked` and `find_linked`.
LinkedModule* as_linked(const void* module);
const LinkedModule::Function* as_linked_function(const void* function);
const LinkedModule::Function* find_linked(LinkedModule& module, const char* name);
void forget_nvshmem_in_modules();

// A stand-in for the CUDA driver, NVRTC and NVSHMEM's host library, in one shared object.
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
/// Changes the device's free memory, unless there is too little.
bool take_device_memory(long bytes);

// nvshmem.cpp
/// The physical piece of the heap that includes an address.
bool find_mapping(std::uintptr_t address, std::uintptr_t* base, std::size_t* size);
/// Fatal if the range is in a heap, this rank's or a peer's, and not inside one live block.
void require_live(const void* address, std::size_t size);
bool is_in_a_peers_heap(const void* address);

// kernel.cpp
bool is_compiled_kernel(const char* image);
/// Null if there is no such kernel.
const void* find_kernel(const char* name);
Work bind_kernel(const void* kernel, unsigned blocks, unsigned threads, const void* argument);

// What CUDA and csrc/nvshmem/primitives.cuh give a kernel, on the CPU: a thread for each of the
// grid's, with the same memory orders. Include it before the kernel's source.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "nvshmem/kernel_types.hpp"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__

namespace cuda_on_threads {

struct Index {
  unsigned x = 0;
};

struct Block {
  static constexpr std::size_t kSlotBytes = 4096;

  explicit Block(unsigned threads) {
    pthread_barrier_init(&barrier, nullptr, threads);
    std::memset(shared, 0xA5, sizeof shared);
  }
  ~Block() { pthread_barrier_destroy(&barrier); }

  // std::barrier has state that all barriers share, which would order one block after another.
  pthread_barrier_t barrier;
  std::atomic<int> votes[2]{};  ///< For __syncthreads_or, whose calls use them in turn.
  alignas(16) std::byte shared[4][kSlotBytes];
};

inline thread_local Block* block = nullptr;
inline thread_local unsigned ballots = 0;
inline std::atomic<std::size_t> slots_taken{0};

/// An order that is treated as relaxed, to show that a test misses it.
inline symmem::device::Order removed = symmem::device::Order::relaxed;

/// Sees the address of each read-modify-write.
inline void (*before_atomic)(const void*) = [](const void*) {};

/// After a trap, the threads of all kernels stand still for good as soon as they wait.
inline std::atomic<bool> trapped{false};
inline void (*after_trap)() = [] { std::abort(); };

[[noreturn]] inline void stand_still() {
  for (;;) ::pause();
}

inline std::memory_order order_of(symmem::device::Order order) {
  using enum symmem::device::Order;
  if (order == relaxed || order == removed) return std::memory_order_relaxed;
  if (order == acq_rel) return std::memory_order_acq_rel;
  return order == acquire ? std::memory_order_acquire : std::memory_order_release;
}

}  // namespace cuda_on_threads

inline thread_local cuda_on_threads::Index threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() { pthread_barrier_wait(&cuda_on_threads::block->barrier); }

inline int __syncthreads_or(int vote) {
  std::atomic<int>& votes = cuda_on_threads::block->votes[cuda_on_threads::ballots++ % 2];
  if (vote != 0) votes.store(1, std::memory_order_relaxed);
  __syncthreads();
  const int any = votes.load(std::memory_order_relaxed);
  __syncthreads();
  if (threadIdx.x == 0) votes.store(0, std::memory_order_relaxed);
  return any;
}

inline void __nanosleep(unsigned) {
  if (cuda_on_threads::trapped.load(std::memory_order_relaxed)) cuda_on_threads::stand_still();
  ::usleep(100);
}

inline float __uint_as_float(std::uint32_t bits) { return std::bit_cast<float>(bits); }
inline std::uint32_t __float_as_uint(float value) { return std::bit_cast<std::uint32_t>(value); }

namespace symmem::device {

template <Order kOrder, class Bits>
Bits load(const Bits* word) {
  return std::atomic_ref(*const_cast<Bits*>(word)).load(cuda_on_threads::order_of(kOrder));
}

template <Order kOrder, class Bits>
void store(Bits* word, std::type_identity_t<Bits> value) {
  std::atomic_ref(*word).store(value, cuda_on_threads::order_of(kOrder));
}

template <Order kOrder>
std::uint32_t increment(std::uint32_t* word) {
  cuda_on_threads::before_atomic(word);
  return std::atomic_ref(*word).fetch_add(1, cuda_on_threads::order_of(kOrder));
}

template <class Bits>
Bits fetch_add(Bits* word, Bits value) {
  cuda_on_threads::before_atomic(word);
  return std::atomic_ref(*word).fetch_add(value, std::memory_order_acq_rel);
}

template <class Bits>
Bits exchange(Bits* word, Bits value) {
  cuda_on_threads::before_atomic(word);
  return std::atomic_ref(*word).exchange(value, std::memory_order_acq_rel);
}

template <class Bits>
Bits compare_exchange(Bits* word, Bits expected, Bits value) {
  cuda_on_threads::before_atomic(word);
  std::atomic_ref(*word).compare_exchange_strong(expected, value, std::memory_order_acq_rel);
  return expected;
}

inline bool compare_and_swap(std::uint32_t* word, std::uint32_t from, std::uint32_t to) {
  return compare_exchange(word, from, to) == from;
}

inline bool try_lock(std::uint32_t* lock) { return exchange(lock, 1U) == 0; }
inline void unlock(std::uint32_t* lock) {
  std::atomic_ref(*lock).store(0, std::memory_order_release);
}

[[noreturn]] inline void trap() {
  cuda_on_threads::trapped = true;
  cuda_on_threads::after_trap();
  cuda_on_threads::stand_still();
}

inline std::uint64_t nanoseconds() {
  return static_cast<std::uint64_t>(
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
}

template <class T>
T& block_shared() {
  static_assert(sizeof(T) <= cuda_on_threads::Block::kSlotBytes);
  static const std::size_t slot = cuda_on_threads::slots_taken++;
  return *reinterpret_cast<T*>(cuda_on_threads::block->shared[slot]);
}

inline float from_half(std::uint16_t bits) {
  return static_cast<float>(std::bit_cast<_Float16>(bits));
}
inline std::uint16_t to_half(float value) {
  return std::bit_cast<std::uint16_t>(static_cast<_Float16>(value));
}

}  // namespace symmem::device

namespace cuda_on_threads {

/// Returns when the kernel has ended.
inline void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  std::vector<std::unique_ptr<Block>> all;
  for (unsigned index = 0; index < blocks; ++index) all.push_back(std::make_unique<Block>(threads));
  const auto run = [&](unsigned index) {
    threadIdx.x = index % threads;
    blockIdx.x = index / threads;
    blockDim.x = threads;
    gridDim.x = blocks;
    block = all[blockIdx.x].get();
    ballots = 0;
    kernel();
  };
  std::vector<std::jthread> others;
  for (unsigned index = 1; index < blocks * threads; ++index) others.emplace_back(run, index);
  run(0);
}

}  // namespace cuda_on_threads

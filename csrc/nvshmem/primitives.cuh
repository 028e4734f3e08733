// All that the kernels need of the GPU. A test that runs them on the CPU defines these itself.
#pragma once

#include "nvshmem/kernel_types.hpp"

#ifdef __CUDACC_RTC__
namespace symmem::device {

template <Order kOrder>
std::uint32_t load(const std::uint32_t* word) {
  std::uint32_t value;
  if constexpr (kOrder == Order::acquire) {
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  } else {
    static_assert(kOrder == Order::relaxed);
    asm volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  }
  return value;
}

template <Order kOrder>
void store(std::uint32_t* word, std::uint32_t value) {
  if constexpr (kOrder == Order::release) {
    asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
  } else {
    static_assert(kOrder == Order::relaxed);
    asm volatile("st.relaxed.sys.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
  }
}

template <Order kOrder>
std::uint64_t load(const std::uint64_t* word) {
  static_assert(kOrder == Order::acquire);
  std::uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

template <Order kOrder>
void store(std::uint64_t* word, std::uint64_t value) {
  static_assert(kOrder == Order::release);
  asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

// These acquire and release, and return the old value. On a peer's memory they need a link that has
// atomics.
// clang-format off
#define SYMMEM_ATOMICS(Bits, width, reg)                                                          \
  inline Bits fetch_add(Bits* word, Bits value) {                                                 \
    Bits old;                                                                                     \
    asm volatile("atom.acq_rel.sys.add.u" width " %0, [%1], %2;"                                  \
                 : "=" reg(old) : "l"(word), reg(value) : "memory");                              \
    return old;                                                                                   \
  }                                                                                               \
  inline Bits exchange(Bits* word, Bits value) {                                                  \
    Bits old;                                                                                     \
    asm volatile("atom.acq_rel.sys.exch.b" width " %0, [%1], %2;"                                 \
                 : "=" reg(old) : "l"(word), reg(value) : "memory");                              \
    return old;                                                                                   \
  }                                                                                               \
  inline Bits compare_exchange(Bits* word, Bits expected, Bits value) {                           \
    Bits old;                                                                                     \
    asm volatile("atom.acq_rel.sys.cas.b" width " %0, [%1], %2, %3;"                              \
                 : "=" reg(old) : "l"(word), reg(expected), reg(value) : "memory");               \
    return old;                                                                                   \
  }
SYMMEM_ATOMICS(std::uint32_t, "32", "r")
SYMMEM_ATOMICS(std::uint64_t, "64", "l")
#undef SYMMEM_ATOMICS
// clang-format on

/// Adds 1 and returns the old value. It orders only this GPU's threads, which takes no system
/// fence. A later release at system scope still publishes all that it has acquired.
template <Order kOrder>
std::uint32_t increment(std::uint32_t* word) {
  static_assert(kOrder == Order::acq_rel);
  std::uint32_t old;
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(old) : "l"(word) : "memory");
  return old;
}

/// Acquires and releases. It loads first: across PCIe a compare-and-swap may be a read and then a
/// write, so one that fails could write an old value over the other side's change.
inline bool compare_and_swap(std::uint32_t* word, std::uint32_t from, std::uint32_t to) {
  return load<Order::acquire>(word) == from && compare_exchange(word, from, to) == from;
}

/// These two are for a word that only this GPU's threads use.
inline bool try_lock(std::uint32_t* lock) {
  std::uint32_t old;
  asm volatile("atom.acquire.gpu.exch.b32 %0, [%1], 1;" : "=r"(old) : "l"(lock) : "memory");
  return old == 0;
}

inline void unlock(std::uint32_t* lock) {
  asm volatile("st.release.gpu.u32 [%0], 0;" : : "l"(lock) : "memory");
}

/// Ends the kernel and makes the context unusable, once this thread's stores have arrived.
[[noreturn]] inline void trap() {
  asm volatile("fence.acq_rel.sys; trap;" : : : "memory");
  __builtin_unreachable();
}

inline std::uint64_t nanoseconds() {
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// The block's one T in shared memory.
template <class T>
T& block_shared() {
  __shared__ T shared;
  return shared;
}

inline float from_half(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

inline std::uint16_t to_half(float value) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

}  // namespace symmem::device
#endif

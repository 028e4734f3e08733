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

/// Returns the old value. Only for this GPU's own memory: PCIe peers may have no atomics.
template <Order kOrder>
std::uint32_t increment(std::uint32_t* word) {
  static_assert(kOrder == Order::acq_rel);
  std::uint32_t old;
  asm volatile("atom.acq_rel.sys.add.u32 %0, [%1], 1;" : "=r"(old) : "l"(word) : "memory");
  return old;
}

/// Acquires and releases. It loads first: across PCIe a compare-and-swap may be a read and then a
/// write, so one that fails could write an old value over the other side's change.
inline bool compare_and_swap(std::uint32_t* word, std::uint32_t from, std::uint32_t to) {
  if (load<Order::acquire>(word) != from) return false;
  std::uint32_t seen;
  asm volatile("atom.acq_rel.sys.cas.b32 %0, [%1], %2, %3;"
               : "=r"(seen)
               : "l"(word), "r"(from), "r"(to)
               : "memory");
  return seen == from;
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

// torch's signal protocol: one 32-bit word for each channel and sender, in the receiver's pad. A
// sender turns it from 0 to 1 and the receiver turns it back, each retrying until it can.
//
// The CPU path and the CUDA kernel both use this file. Only the three primitives differ.
#pragma once

#ifdef __CUDACC_RTC__
#include "nvshmem/primitives.cuh"
#else
#include <atomic>
#include <cstddef>
#include <cstdint>
#endif

namespace symmem::signals::protocol {

#ifdef __CUDACC_RTC__

// A signal carries the sender's earlier writes to another GPU.
inline std::uint32_t load(std::uint32_t* word) {
  return device::load<device::Order::acquire>(word);
}

inline void store(std::uint32_t* word, std::uint32_t value) {
  device::store<device::Order::release>(word, value);
}

using device::compare_and_swap;

#else

// Sequentially consistent: a signal carries the sender's earlier writes, and pairs with a Doorbell.
inline std::uint32_t load(std::uint32_t* word) { return std::atomic_ref(*word).load(); }

inline void store(std::uint32_t* word, std::uint32_t value) { std::atomic_ref(*word).store(value); }

inline bool compare_and_swap(std::uint32_t* word, std::uint32_t from, std::uint32_t to) {
  return std::atomic_ref(*word).compare_exchange_strong(from, to);
}

#endif

inline std::uint32_t* word(std::byte* pad, std::size_t ranks, std::size_t channel,
                           std::size_t sender) {
  return reinterpret_cast<std::uint32_t*>(pad) + (channel * ranks) + sender;
}

inline bool try_put(std::uint32_t* word) { return compare_and_swap(word, 0, 1); }

/// Loads first, so that a spinning receiver does not keep taking the cache line from the sender.
inline bool try_take(std::uint32_t* word) {
  return load(word) == 1 && compare_and_swap(word, 1, 0);
}

}  // namespace symmem::signals::protocol

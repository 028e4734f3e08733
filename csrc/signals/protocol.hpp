// torch's signal protocol: one 32-bit word for each channel and sender, in the receiver's pad. A
// sender turns it from 0 to 1 and the receiver turns it back, each retrying until it can.
//
// The CUDA kernel has the same layout, and primitives of its own.
#pragma once

#ifndef __CUDACC_RTC__
#include <atomic>
#include <cstddef>
#include <cstdint>
#endif

namespace symmem::signals::protocol {

inline std::uint32_t* word(std::byte* pad, std::size_t ranks, std::size_t channel,
                           std::size_t sender) {
  return reinterpret_cast<std::uint32_t*>(pad) + (channel * ranks) + sender;
}

#ifndef __CUDACC_RTC__

// Sequentially consistent: a signal carries the sender's earlier writes, and pairs with a Doorbell.
inline std::uint32_t load(std::uint32_t* word) { return std::atomic_ref(*word).load(); }

inline bool compare_and_swap(std::uint32_t* word, std::uint32_t from, std::uint32_t to) {
  return std::atomic_ref(*word).compare_exchange_strong(from, to);
}

inline bool try_put(std::uint32_t* word) { return compare_and_swap(word, 0, 1); }

/// Loads first, so that a spinning receiver does not keep taking the cache line from the sender.
inline bool try_take(std::uint32_t* word) {
  return load(word) == 1 && compare_and_swap(word, 1, 0);
}

#endif

}  // namespace symmem::signals::protocol

// torch's signal protocol: one 32-bit word for each channel and sender, in the receiver's pad. A
// sender turns it from 0 to 1 and the receiver turns it back, each retrying until it can.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace symmem::ops::protocol {

inline std::uint32_t* word(std::byte* pad, std::size_t ranks, std::size_t channel,
                           std::size_t sender) {
  return reinterpret_cast<std::uint32_t*>(pad) + (channel * ranks) + sender;
}

/// Sequentially consistent: a signal carries the sender's earlier writes, and pairs with a
/// Doorbell.
inline bool turn(std::uint32_t* word, std::uint32_t from, std::uint32_t to) {
  return std::atomic_ref(*word).compare_exchange_strong(from, to);
}

inline bool try_put(std::uint32_t* word) { return turn(word, 0, 1); }

/// Looks before it swaps, so that a spinning receiver does not take the line from the sender.
inline bool try_take(std::uint32_t* word) {
  return std::atomic_ref(*word).load() == 1 && turn(word, 1, 0);
}

}  // namespace symmem::ops::protocol

// Copies with either kind of store.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace symmem::host {

/// Streaming (non-temporal) stores go round the caches, so they need not first take each line away
/// from the core that read it last. The next reader then has to fetch it from memory.
enum class Stores : std::uint8_t { plain, streaming };

/// A result of this size will have left the caches before it is used, so streaming it costs its
/// reader nothing.
constexpr std::size_t kUncachedBytes = std::size_t{8} << 20U;

constexpr Stores stores_for_result(std::size_t nbytes) noexcept {
  return nbytes >= kUncachedBytes ? Stores::streaming : Stores::plain;
}

void copy_long(std::byte* to, const std::byte* from, std::size_t nbytes, Stores stores) noexcept;

/// The two ranges are the same or apart. No later store overtakes those of the copy.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t nbytes,
                       Stores stores = Stores::plain) noexcept {
  constexpr std::size_t kShortBytes = 1024;
  if (nbytes == 0 || to == from) return;
  if (nbytes > kShortBytes) return copy_long(to, from, nbytes, stores);
  std::memcpy(to, from, nbytes);
}

}  // namespace symmem::host

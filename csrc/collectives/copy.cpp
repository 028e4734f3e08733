#include "collectives/copy.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace symmem::collectives {
namespace {

/// Copies go in blocks, since glibc may give up the faster `rep movsb` at the L2 cache's size.
constexpr std::size_t kBlockBytes = std::size_t{256} << 10U;

/// A result of this size will have left the caches before it is used, so it may as well go round
/// them. That saves reading each line before it is written.
constexpr std::size_t kStreamFromBytes = std::size_t{8} << 20U;

/// Copies with non-temporal stores, and returns how many of the first bytes it has copied.
std::size_t stream([[maybe_unused]] std::byte* to, [[maybe_unused]] const std::byte* from,
                   [[maybe_unused]] std::size_t nbytes) noexcept {
  std::size_t at = 0;
#ifdef __x86_64__
  constexpr std::size_t kLine = 64;
  at = std::min((0 - reinterpret_cast<std::uintptr_t>(to)) % kLine, nbytes);
  std::memcpy(to, from, at);
  for (const std::size_t end = at + ((nbytes - at) / kLine * kLine); at < end;
       at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
  _mm_sfence();  // Otherwise a later signal could overtake these stores.
#endif
  return at;
}

}  // namespace

void copy_part(std::byte* to, const std::byte* from, std::size_t nbytes,
               std::size_t total) noexcept {
  if (nbytes == 0) return;
  if (to < from + nbytes && from < to + nbytes) {
    std::memmove(to, from, nbytes);
    return;
  }
  for (std::size_t at = total >= kStreamFromBytes ? stream(to, from, nbytes) : 0; at < nbytes;
       at += kBlockBytes)
    std::memcpy(to + at, from + at, std::min(kBlockBytes, nbytes - at));
}

}  // namespace symmem::collectives

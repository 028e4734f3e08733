#include "host/copy.hpp"

#include <algorithm>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace symmem::host {
namespace {

/// Copies go in blocks, since glibc may give up the faster `rep movsb` at the L2 cache's size.
constexpr std::size_t kBlockBytes = std::size_t{256} << 10U;

/// Copies with non-temporal stores, and returns how many of the first bytes it has copied.
std::size_t stream([[maybe_unused]] std::byte* to, [[maybe_unused]] const std::byte* from,
                   [[maybe_unused]] std::size_t nbytes) noexcept {
  std::size_t at = 0;
#ifdef __x86_64__
  constexpr std::size_t kLine = 64;
  at = std::min((0 - reinterpret_cast<std::uintptr_t>(to)) % kLine, nbytes);
  std::memcpy(to, from, at);
  for (; nbytes - at >= kLine; at += kLine) {
    const auto* source = reinterpret_cast<const __m128i*>(from + at);
    auto* line = reinterpret_cast<__m128i*>(to + at);
#pragma GCC unroll 4
    for (std::size_t part = 0; part < kLine / sizeof(__m128i); ++part)
      _mm_stream_si128(line + part, _mm_loadu_si128(source + part));
  }
  _mm_sfence();  // Otherwise a later signal could overtake these stores.
#endif
  return at;
}

}  // namespace

void copy_long(std::byte* to, const std::byte* from, std::size_t nbytes, Stores stores) noexcept {
  for (std::size_t at = stores == Stores::streaming ? stream(to, from, nbytes) : 0; at < nbytes;
       at += kBlockBytes)
    std::memcpy(to + at, from + at, std::min(kBlockBytes, nbytes - at));
}

}  // namespace symmem::host

// Pieces of error messages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <sstream>
#include <string>

namespace symmem {

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// "400 bytes", or "4194304 bytes (4.0 MiB)".
std::string bytes_text(std::size_t nbytes);

/// The bits of a 64-bit word, as the number that they stand for.
inline std::string number_text(std::uint64_t bits, bool is_signed) {
  return is_signed ? std::to_string(static_cast<std::int64_t>(bits)) : std::to_string(bits);
}

/// "rank 3", or "ranks 0, 2-5". `ranks` is in ascending order.
std::string ranks_text(std::span<const int> ranks);

}  // namespace symmem

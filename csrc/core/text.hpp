// Pieces of error messages.
#pragma once

#include <cstddef>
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

/// "rank 3", or "ranks 0, 2-5". `ranks` is in ascending order.
std::string ranks_text(std::span<const int> ranks);

}  // namespace symmem

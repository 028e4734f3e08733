// Pieces of error messages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <vector>

namespace symmem {

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// Formats a size, as in "400 bytes" or "4194304 bytes (4.0 MiB)".
std::string bytes_text(std::size_t nbytes);

/// The bits of a 64-bit word, as the number that they stand for.
inline std::string number_text(std::uint64_t bits, bool is_signed) {
  return is_signed ? std::to_string(static_cast<std::int64_t>(bits)) : std::to_string(bits);
}

/// Formats ranks that are in ascending order, as in "rank 3" or "ranks 0, 2-5".
std::string ranks_text(std::span<const int> ranks);

/// Lists what ranks said. Those that said the same share a line, so many give a short message.
std::string lines_by_rank(const std::map<std::string, std::vector<int>>& ranks_by_text);

}  // namespace symmem

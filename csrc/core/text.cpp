#include "core/text.hpp"

#include <array>
#include <iomanip>

namespace symmem {

std::string bytes_text(std::size_t nbytes) {
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (nbytes < 1024) return cat(nbytes, " bytes");
  double scaled = static_cast<double>(nbytes) / 1024;
  std::size_t unit = 0;
  for (; scaled >= 1024; ++unit) scaled /= 1024;
  return cat(nbytes, " bytes (", std::fixed, std::setprecision(1), scaled, " ", units.at(unit),
             ")");
}

std::string ranks_text(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += cat(first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += cat("-", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string lines_by_rank(const std::map<std::string, std::vector<int>>& ranks_by_text) {
  std::map<int, std::string> by_first_rank;
  for (const auto& [text, ranks] : ranks_by_text)
    by_first_rank[ranks.front()] = cat("\n  ", ranks_text(ranks), ": ", text);
  std::string lines;
  for (const auto& [rank, line] : by_first_rank) lines += line;
  return lines;
}

}  // namespace symmem

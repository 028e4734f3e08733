#include "core/serials.hpp"

#include <algorithm>

namespace symmem {

Serials::Serials(std::vector<std::uint64_t> serials) {
  std::ranges::sort(serials);
  for (const std::uint64_t serial : serials) {
    if (!runs_.empty() && serial <= runs_.back().last + 1) {
      runs_.back().last = serial;
    } else {
      runs_.push_back({serial, serial});
    }
  }
}

bool Serials::contains(std::uint64_t serial) const noexcept {
  const auto run = std::ranges::lower_bound(runs_, serial, {}, &Run::last);
  return run != runs_.end() && run->first <= serial;
}

std::vector<std::uint64_t> Serials::list() const {
  std::vector<std::uint64_t> serials;
  for (const Run& run : runs_) {
    for (std::uint64_t serial = run.first; serial <= run.last; ++serial) serials.push_back(serial);
  }
  return serials;
}

void Serials::append_to(std::vector<std::byte>& record) const {
  append(record, bytes_of(std::uint64_t{runs_.size()}));
  append(record, std::as_bytes(std::span(runs_)));
}

Serials Serials::take_from(Bytes& record) {
  Serials serials;
  for (auto count = take<std::uint64_t>(record); count != 0; --count) {
    serials.runs_.push_back(take<Run>(record));
  }
  return serials;
}

}  // namespace symmem

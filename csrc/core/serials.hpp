// A set of allocation serials. It is sent as runs, since neighbours tend to be released together.
#pragma once

#include <cstdint>
#include <vector>

#include "core/bytes.hpp"

namespace symmem {

class Serials {
 public:
  Serials() = default;
  explicit Serials(std::vector<std::uint64_t> serials);

  [[nodiscard]] bool contains(std::uint64_t serial) const noexcept;

  /// Returns the serials in ascending order.
  [[nodiscard]] std::vector<std::uint64_t> list() const;

  void append_to(std::vector<std::byte>& record) const;
  static Serials take_from(Bytes& record);

  bool operator==(const Serials&) const = default;

 private:
  struct Run {
    std::uint64_t first;
    std::uint64_t last;
    bool operator==(const Run&) const = default;
  };
  std::vector<Run> runs_;
};

}  // namespace symmem

// What can be done to a word of symmetric memory. Both the host compiler and NVRTC read this file.
#pragma once

#include "nvshmem/kernel_types.hpp"

namespace symmem::signals {

/// An atomic update that acquires and releases. A 32-bit word uses the low half of each number.
struct Update {
  /// The first two are signals, which return nothing and so need not wait for the peer.
  enum class Kind : std::uint8_t { set, add, fetch_add, swap, compare_swap };

  Kind kind = Kind::set;
  std::uint64_t value = 0;
  std::uint64_t expected = 0;
};

/// What a wait asks of a flag, which is a 64-bit word.
struct Condition {
  /// The values are those of NVSHMEM_CMP_*.
  enum class Comparison : std::uint8_t { equal, unequal, greater, at_most, less, at_least };

  Comparison comparison;
  bool is_signed;
  std::uint64_t value;

  [[nodiscard]] bool holds(std::uint64_t flag) const {
    const bool less = is_signed ? static_cast<std::int64_t>(flag) < static_cast<std::int64_t>(value)
                                : flag < value;
    switch (comparison) {
      case Comparison::equal:
        return flag == value;
      case Comparison::unequal:
        return flag != value;
      case Comparison::greater:
        return !less && flag != value;
      case Comparison::at_most:
        return less || flag == value;
      case Comparison::less:
        return less;
      default:
        return !less;
    }
  }
};

/// The operators as error messages show them, in the order of Condition::Comparison.
// NOLINTNEXTLINE(*-avoid-c-arrays): NVRTC has no std::array.
constexpr const char* kComparisonNames[] = {"==", "!=", ">", "<=", "<", ">="};

}  // namespace symmem::signals

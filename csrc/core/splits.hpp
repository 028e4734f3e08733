// What can be wrong with the splits of all_to_all_v. Both the host compiler and NVRTC read this
// file, since on a GPU only kernels see the splits.
#pragma once

#ifndef __CUDACC_RTC__
#include "core/error.hpp"
#endif

namespace symmem {

struct SplitsFault {
  enum class Kind : std::uint32_t {  // NOLINT(performance-enum-size)
    none,
    negative,     ///< `rank` has a split of `rows` for rank `other`.
    short_input,  ///< `rank` has splits that come to at least `rows`, and an input of `other`.
    overflow,     ///< `rank` would receive `rows`, and has room for `other`.
    unreachable,  ///< The network can reach neither `rank`'s output nor rank `other`'s input.
  };

  // The members have no initializers, because a kernel's shared memory cannot have any.
  Kind kind;
  std::uint32_t rank;
  std::int64_t rows;
  std::int64_t other;

  explicit operator bool() const { return kind != Kind::none; }
};

/// Checks one sender's splits against the rows of its input.
inline SplitsFault check_splits(std::uint32_t rank, const std::int64_t* splits, std::uint32_t ranks,
                                std::int64_t input_rows) {
  std::int64_t total = 0;
  for (std::uint32_t peer = 0; peer < ranks; ++peer) {
    const std::int64_t rows = splits[peer];
    if (rows < 0) return {SplitsFault::Kind::negative, rank, rows, peer};
    if (rows > input_rows) return {SplitsFault::Kind::short_input, rank, rows, input_rows};
    total += rows;
    if (total > input_rows) return {SplitsFault::Kind::short_input, rank, total, input_rows};
  }
  return {};
}

inline SplitsFault check_room(std::uint32_t rank, std::int64_t rows, std::int64_t output_rows) {
  return rows > output_rows ? SplitsFault{SplitsFault::Kind::overflow, rank, rows, output_rows}
                            : SplitsFault{};
}

#ifndef __CUDACC_RTC__
/// Describes a fault to the user. `at` is " at file:line" or empty, and `more` ends the message.
inline Error error_for(const SplitsFault& fault, std::string_view at, std::string_view more = {}) {
  const auto error = [&](const auto&... what) {
    return Error(ErrorKind::invalid_argument, "all_to_all_v", at, " wrote nothing: rank ",
                 fault.rank, what..., more);
  };
  switch (fault.kind) {
    case SplitsFault::Kind::negative:
      return error("'s splits[", fault.other, "] is negative: ", fault.rows);
    case SplitsFault::Kind::short_input:
      return error("'s splits add up to at least ", fault.rows, " rows, but its tensor has ",
                   fault.other);
    case SplitsFault::Kind::overflow:
      return error(" would receive ", fault.rows, " rows, but its out has ", fault.other);
    default:
      return error("'s out is not symmetric and neither is rank ", fault.other,
                   "'s tensor; in a group with network peers, one of them must be");
  }
}
#endif

}  // namespace symmem

// Plain values as bytes and back, for the records that ranks exchange.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/error.hpp"

namespace symmem {

using Bytes = std::span<const std::byte>;

template <class T>
concept Plain = std::has_unique_object_representations_v<T>;

template <Plain T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

inline Bytes bytes_of_text(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view text_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline void append(std::vector<std::byte>& record, Bytes part) {
  const std::size_t end = record.size();
  record.resize(end + part.size());
  if (!part.empty()) std::memcpy(&record[end], part.data(), part.size());
}

/// Reads a T from the front of `bytes` and steps past it.
template <Plain T>
T take(Bytes& bytes) {
  if (bytes.size() < sizeof(T)) {
    throw Error(ErrorKind::asymmetry,
                "a peer's record is cut short: do all ranks run the same "
                "version of symmem?");
  }
  T value{};
  std::memcpy(&value, bytes.data(), sizeof(T));
  bytes = bytes.subspan(sizeof(T));
  return value;
}

/// Reads a T from the front of `bytes`.
template <Plain T>
T peek(Bytes bytes) {
  return take<T>(bytes);
}

/// Folds a word into a fingerprint.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
  return hash ^ (hash >> 29U);
}

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace symmem

// The one exception type of the C++ layers. Each kind is a Python class in symmem/_base/errors.py.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/text.hpp"

namespace symmem {

enum class ErrorKind : std::uint8_t {
  usage,
  wrong_type,
  invalid_argument,
  asymmetry,
  out_of_memory,
  stale_handle,
  in_use,
  peer_timeout,
  peer_lost,
  backend_unavailable,
};

class Error : public std::runtime_error {
 public:
  /// The message is the concatenation of `parts`.
  template <class... Parts>
  explicit Error(ErrorKind kind, const Parts&... parts)
      : std::runtime_error(labelled(kind, cat(parts...))), kind_(kind) {}

  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

 private:
  /// Callers of torch.distributed recognise a timeout by that word, between spaces.
  static std::string labelled(ErrorKind kind, std::string message) {
    if (kind == ErrorKind::peer_timeout && message.find(" timeout ") == std::string::npos) {
      message += " (a timeout error)";
    }
    return message;
  }

  ErrorKind kind_;
};

}  // namespace symmem

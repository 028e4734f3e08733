// The buffer that one group's collectives across hosts use in turn.
#pragma once

#include <optional>

#include "engine/tensor.hpp"

namespace symmem::engine {

/// It is kept between calls, since fresh pages would slow every large call. The
/// group's lock guards it.
class Scratch {
 public:
  /// Returns at least `nbytes`, which last until the next call. Throws `out_of_memory`.
  std::byte* reserve(std::size_t nbytes) {
    if (buffer_ && buffer_->operand().nbytes >= nbytes) return buffer_->data();
    return buffer_.emplace(nbytes).data();
  }

 private:
  std::optional<PrivateCopy> buffer_;
};

}  // namespace symmem::engine

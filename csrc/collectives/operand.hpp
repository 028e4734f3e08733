// The memory that a collective reads and writes, as runs of bytes in row-major order.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "core/lease.hpp"
#include "host/copy.hpp"

namespace symmem::collectives {

using host::copy_bytes;
using host::Stores;

/// How the elements of a tensor that is not plain lie in memory, and what their bits mean.
struct Layout {
  struct Axis {
    std::size_t size;
    std::size_t stride;  ///< In bytes.
  };
  /// torch negates and conjugates lazily: the view has a flag, and the memory is unchanged.
  enum class Sign : std::uint8_t { as_stored, negate_integer, negate_float };

  std::vector<Axis> axes;  ///< Innermost first, and never empty.
  std::size_t itemsize;
  /// There is a sign for each half of a complex element. Any other element uses only the first.
  std::array<Sign, 2> signs{};
  bool complex = false;

  /// Bytes from the first element to the end of the last.
  [[nodiscard]] std::size_t extent() const noexcept;
};

/// `nbytes` of a tensor's elements. It owns nothing. Offsets and sizes are whole elements.
struct Operand {
  std::byte* data = nullptr;  ///< If plain, the first of these bytes; otherwise the tensor's first.
  std::size_t nbytes = 0;
  const Lease* lease = nullptr;    ///< Set if it is plain, and in this rank's symmetric memory.
  const Layout* layout = nullptr;  ///< Null if it is plain: contiguous, and just what it stores.
  std::size_t start = 0;           ///< If not plain: the bytes of the tensor that come before it.

  [[nodiscard]] bool plain() const noexcept { return layout == nullptr; }

  /// Up to `length` bytes from `at`; fewer, or none, where the operand ends.
  [[nodiscard]] Operand slice(std::size_t at, std::size_t length) const noexcept {
    at = std::min(at, nbytes);
    length = std::min(length, nbytes - at);
    if (plain()) return {data + at, length, lease};
    return {data, length, nullptr, layout, start + at};
  }

  /// Copies all its elements to, or from, contiguous memory. Only a plain operand can stream.
  void read(std::byte* to, Stores stores = Stores::plain) const {
    plain() ? copy_bytes(to, data, nbytes, stores) : pack(to);
  }
  void write(const std::byte* from, Stores stores = Stores::plain) const {
    plain() ? copy_bytes(data, from, nbytes, stores) : unpack(from);
  }

  /// `from` has the same size, and is either this very memory or apart from it.
  void copy_from(const Operand& from, Stores stores = Stores::plain) const;

  /// This may also be true of two strided operands that only interleave.
  [[nodiscard]] bool overlaps(const Operand& other) const noexcept;

 private:
  void pack(std::byte* to) const;
  void unpack(const std::byte* from) const;
};

/// The size of a bounce buffer on the stack. It is a multiple of every element's size.
constexpr std::size_t kBounceBytes = std::size_t{16} << 10U;

/// One operand for each rank of a group.
class Pieces {
 public:
  explicit Pieces(std::span<const Operand> list) noexcept : list_(list) {}

  /// Equal parts of `whole`.
  Pieces(const Operand& whole, std::size_t ranks) noexcept
      : whole_(whole), each_(whole.nbytes / ranks) {}

  /// The whole is empty if the pieces are a list.
  [[nodiscard]] const Operand& whole() const noexcept { return whole_; }

  [[nodiscard]] Operand operator[](std::size_t rank) const noexcept {
    return list_.empty() ? whole_.slice(rank * each_, each_) : list_[rank];
  }

  [[nodiscard]] std::size_t longest() const noexcept {
    return list_.empty() ? each_ : std::ranges::max(list_, {}, &Operand::nbytes).nbytes;
  }

 private:
  std::span<const Operand> list_;
  Operand whole_;
  std::size_t each_ = 0;
};

}  // namespace symmem::collectives

// A tensor as the engine sees it, whichever front end it came through.
#pragma once

#include <memory>
#include <string>

#include "collectives/operand.hpp"

namespace symmem::engine {

/// A dtype. There is one object for each, which lives as long as the process.
struct ElementType {
  /// `opaque` elements can be moved, but not reduced.
  enum class Kind : std::uint8_t {
    signed_integer,
    unsigned_integer,
    boolean,
    floating,
    bfloat,
    complex,
    opaque
  };

  std::string name;
  std::size_t itemsize;
  Kind kind;
};

/// What a front end knows about a tensor. A Tensor copies what it needs from this.
struct Description {
  std::byte* data = nullptr;
  const ElementType* type = nullptr;
  std::span<const std::int64_t> shape{};
  std::span<const std::int64_t> strides{};  ///< In elements, never negative. Empty if contiguous.
  bool negated = false;
  bool conjugated = false;
};

/// A Tensor keeps symmetric memory active. Whoever makes one must keep any other memory alive.
class Tensor {
 public:
  /// Stands for an argument that could not be read, and whose operation is refused.
  Tensor() = default;

  /// No address space holds more. Below this, no sum or product of sizes over a group's ranks can
  /// wrap.
  static constexpr std::size_t kMaxBytes = std::size_t{1} << 47U;

  /// `lease` is on the allocation at `description.data`, if there is one. Throws if the tensor is
  /// expanded beyond `kMaxBytes`, or reaches past the end of that allocation.
  Tensor(const Description& description, Lease lease);

  [[nodiscard]] collectives::Operand operand() const noexcept {
    return {data_, nbytes_, exposable_ ? &lease_ : nullptr, layout_.get()};
  }
  [[nodiscard]] const ElementType* type() const noexcept { return type_; }
  [[nodiscard]] const Lease& lease() const noexcept { return lease_; }
  [[nodiscard]] std::size_t nbytes() const noexcept { return nbytes_; }
  [[nodiscard]] std::size_t elements() const noexcept { return nbytes_ / type_->itemsize; }

  /// The size of the first dimension, or -1 if there is none.
  [[nodiscard]] std::int64_t rows() const noexcept { return rows_; }

  /// The bytes of one index of that dimension, even if it is empty.
  [[nodiscard]] std::size_t row_bytes() const noexcept { return row_bytes_; }

  /// False only if no two elements share an address. Those of `unfold` do.
  [[nodiscard]] bool may_overlap_itself() const;

  /// Throws if the tensor is expanded, so that several elements are one.
  void check_writable() const;

 private:
  std::byte* data_ = nullptr;
  std::size_t nbytes_ = 0;
  std::int64_t rows_ = -1;
  std::size_t row_bytes_ = 0;
  const ElementType* type_ = nullptr;
  std::unique_ptr<collectives::Layout> layout_;
  Lease lease_;
  bool exposable_ = false;
};

/// A plain copy of an operand.
class PrivateCopy {
 public:
  /// Throws `out_of_memory`.
  explicit PrivateCopy(std::size_t nbytes);
  explicit PrivateCopy(const collectives::Operand& of) : PrivateCopy(of.nbytes) { of.read(data()); }

  [[nodiscard]] std::byte* data() const noexcept { return memory_.get(); }
  [[nodiscard]] collectives::Operand operand() const noexcept { return {data(), nbytes_}; }

 private:
  std::unique_ptr<std::byte[]> memory_;  // NOLINT(*-avoid-c-arrays)
  std::size_t nbytes_;
};

}  // namespace symmem::engine

#include "engine/tensor.hpp"

#include "core/error.hpp"
#include "engine/overlap.hpp"

namespace symmem::engine {
namespace {

using collectives::Layout;

bool is_contiguous(const Description& tensor) noexcept {
  std::int64_t expected = 1;
  for (std::size_t axis = tensor.strides.size(); axis-- != 0;) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

std::unique_ptr<Layout> layout_of(const Description& tensor, std::size_t nbytes) {
  using enum ElementType::Kind;
  using Sign = Layout::Sign;
  const std::size_t itemsize = tensor.type->itemsize;
  auto layout = std::make_unique<Layout>(
      Layout{.axes = {}, .itemsize = itemsize, .complex = tensor.type->kind == complex});
  auto& axes = layout->axes;
  for (std::size_t axis = tensor.strides.size(); axis-- != 0;) {
    const auto size = static_cast<std::size_t>(tensor.shape[axis]);
    const std::size_t stride = static_cast<std::size_t>(tensor.strides[axis]) * itemsize;
    if (!axes.empty() && axes.back().size * axes.back().stride == stride) {
      axes.back().size *= size;  // The two are one longer axis.
    } else if (size != 1) {
      axes.push_back({size, stride});
    }
  }
  if (axes.empty()) axes.push_back({nbytes / itemsize, itemsize});

  const bool integer = tensor.type->kind == signed_integer || tensor.type->kind == unsigned_integer;
  if (tensor.negated) layout->signs[0] = integer ? Sign::negate_integer : Sign::negate_float;
  if (layout->complex && tensor.negated != tensor.conjugated) layout->signs[1] = Sign::negate_float;
  return layout;
}

/// A size of 0 counts as 1, since a row's bytes must not wrap even if there is no row.
void check_size(const Description& tensor) {
  std::size_t bytes = tensor.type->itemsize;
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes) ||
        bytes > Tensor::kMaxBytes) {
      throw Error(ErrorKind::invalid_argument,
                  "the tensor is too large: its elements come to over ",
                  bytes_text(Tensor::kMaxBytes));
    }
  }
}

}  // namespace

Tensor::Tensor(const Description& description, Lease lease)
    : nbytes_(description.type->itemsize),
      rows_(description.shape.empty() ? -1 : description.shape.front()),
      row_bytes_(nbytes_),
      type_(description.type),
      lease_(std::move(lease)) {
  check_size(description);
  if (rows_ >= 0) {
    for (const std::int64_t size : description.shape.subspan(1))
      row_bytes_ *= static_cast<std::size_t>(size);
    nbytes_ = row_bytes_ * static_cast<std::size_t>(rows_);
  }
  if (nbytes_ == 0) return;
  data_ = description.data;
  if (description.negated || description.conjugated || !is_contiguous(description)) {
    layout_ = layout_of(description, nbytes_);
  }
  if (!lease_) return;
  // A signal pad may begin right where the data ends. It is no part of the allocation's bytes.
  const auto room = static_cast<std::size_t>(lease_.data() + lease_->nbytes - data_);
  const bool in_pad = room == 0 && lease_->nbytes == lease_->pad_offset();
  if ((layout_ ? layout_->extent() : nbytes_) > (in_pad ? lease_->pad_size : room)) {
    throw Error(ErrorKind::invalid_argument, "the tensor reaches past the end of the ",
                lease_->nbytes, " bytes that were allocated at ", lease_->origin.site);
  }
  exposable_ = !in_pad && !layout_;
}

bool Tensor::may_overlap_itself() const { return engine::may_overlap_itself(operand()); }

void Tensor::check_writable() const {
  const auto repeats = [](const Layout::Axis& axis) { return axis.stride == 0; };
  if (layout_ && std::ranges::any_of(layout_->axes, repeats)) {
    throw Error(
        ErrorKind::invalid_argument,
        "the tensor to be written is expanded, so that its elements overlap; clone it first");
  }
}

PrivateCopy::PrivateCopy(std::size_t nbytes)
    : memory_(new (std::nothrow) std::byte[nbytes]), nbytes_(nbytes) {
  if (!memory_)
    throw Error(ErrorKind::out_of_memory, "cannot allocate a buffer of ", bytes_text(nbytes));
}

}  // namespace symmem::engine

#include "collectives/operand.hpp"

#include <bit>
#include <functional>

namespace symmem::collectives {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Calls `visit(address, stride, count, done)` for each run of elements along the innermost axis.
/// `done` is the number of elements before the run.
template <class Visit>
void for_each_run(const Operand& operand, const Visit& visit) {
  const Layout& layout = *operand.layout;
  const Layout::Axis inner = layout.axes.front();
  const std::size_t total = operand.nbytes / layout.itemsize;
  const std::size_t first = operand.start / layout.itemsize;
  for (std::size_t done = 0; done < total;) {
    std::byte* address = operand.data;
    for (std::size_t index = first + done; const Layout::Axis& axis : layout.axes) {
      address += index % axis.size * axis.stride;
      index /= axis.size;
    }
    const std::size_t count = std::min(total - done, inner.size - ((first + done) % inner.size));
    visit(address, inner.stride, count, done);
    done += count;
  }
}

template <std::size_t Itemsize>
void copy_items(std::byte* to, std::size_t to_stride, const std::byte* from,
                std::size_t from_stride, std::size_t count) {
  for (std::size_t item = 0; item < count; ++item) {
    std::memcpy(to + (item * to_stride), from + (item * from_stride), Itemsize);
  }
}

void copy_run(std::byte* to, std::size_t to_stride, const std::byte* from, std::size_t from_stride,
              std::size_t count, std::size_t itemsize) {
  if (to_stride == itemsize && from_stride == itemsize)
    return copy_bytes(to, from, count * itemsize);
  constexpr std::array kBySize{copy_items<1>, copy_items<2>, copy_items<4>, copy_items<8>,
                               copy_items<16>};
  kBySize.at(static_cast<std::size_t>(std::countr_zero(itemsize)))(to, to_stride, from, from_stride,
                                                                   count);
}

/// Turns stored elements into what they mean, or back: negating twice changes nothing.
void apply_signs(const Layout& layout, std::byte* first, std::size_t stride, std::size_t count) {
  const std::size_t width = layout.complex ? layout.itemsize / 2 : layout.itemsize;
  for (std::size_t half = 0; half < 2; ++half) {
    const Layout::Sign sign = layout.signs.at(half);
    for (std::size_t item = 0; sign != Layout::Sign::as_stored && item < count; ++item) {
      std::byte* number = first + (item * stride) + (half * width);
      if (sign == Layout::Sign::negate_float) {
        number[width - 1] ^= std::byte{0x80};
      } else {
        std::uint64_t value = 0;
        std::memcpy(&value, number, width);
        value = ~value + 1;
        std::memcpy(number, &value, width);
      }
    }
  }
}

}  // namespace

std::size_t Layout::extent() const noexcept {
  std::size_t bytes = itemsize;
  for (const Axis& axis : axes) bytes += (axis.size - 1) * axis.stride;
  return bytes;
}

void Operand::pack(std::byte* to) const {
  const std::size_t itemsize = layout->itemsize;
  for_each_run(*this, [&](std::byte* run, std::size_t stride, std::size_t count, std::size_t done) {
    copy_run(to + (done * itemsize), itemsize, run, stride, count, itemsize);
  });
  apply_signs(*layout, to, itemsize, nbytes / itemsize);
}

void Operand::unpack(const std::byte* from) const {
  const std::size_t itemsize = layout->itemsize;
  for_each_run(*this, [&](std::byte* run, std::size_t stride, std::size_t count, std::size_t done) {
    copy_run(run, stride, from + (done * itemsize), itemsize, count, itemsize);
    apply_signs(*layout, run, stride, count);
  });
}

void Operand::copy_from(const Operand& from, Stores stores) const {
  if (from.plain()) return write(from.data, stores);
  if (plain()) return from.read(data);
  std::array<std::byte, kBounceBytes> bounce;  // NOLINT(*-member-init)
  for (std::size_t at = 0; at < nbytes; at += kBounceBytes) {
    from.slice(at, kBounceBytes).read(bounce.data());
    slice(at, kBounceBytes).write(bounce.data());
  }
}

bool Operand::overlaps(const Operand& other) const noexcept {
  const auto end = [](const Operand& of) {
    return of.data + (of.plain() ? of.nbytes : of.layout->extent());
  };
  const std::less<const std::byte*> before;
  return nbytes != 0 && other.nbytes != 0 && before(data, end(other)) &&
         before(other.data, end(*this));
}

}  // namespace symmem::collectives

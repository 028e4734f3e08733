// The loads and stores of an interpreted kernel. Each element moves in one instruction, as on a
// GPU.
#include <span>

#include "bindings/bridge/bridge.hpp"
#include "core/error.hpp"

namespace symmem::bindings {
namespace {

using Bits128 = std::uint64_t __attribute__((vector_size(16)));

template <class Bits, bool Stores>
void move_each(std::span<const std::uintptr_t> addresses, const bool* mask, std::byte* values) {
  // NOLINTNEXTLINE(modernize-use-using): Clang ignores the alignment on an alias.
  typedef Bits Unaligned __attribute__((aligned(1), may_alias));
  auto* own = reinterpret_cast<Unaligned*>(values);
  for (std::size_t at = 0; at < addresses.size(); ++at) {
    if (!mask[at]) continue;
    auto* shared = reinterpret_cast<volatile Unaligned*>(addresses[at]);
    if constexpr (Stores) {
      *shared = own[at];
    } else {
      own[at] = *shared;
    }
  }
}

/// The arrays must be contiguous.
template <bool Stores>
void move(const py::buffer& addresses, const py::buffer& mask, const py::buffer& values) {
  const py::buffer_info where = addresses.request();
  const py::buffer_info chosen = mask.request();
  const py::buffer_info own = values.request(/*writable=*/!Stores);
  if (chosen.size != where.size || own.size != where.size) {
    throw Error(ErrorKind::invalid_argument, "an access has ", where.size, " addresses, but ",
                own.size, " values and a mask of ", chosen.size);
  }
  const auto as = [&]<class Bits>(Bits) {
    if (own.itemsize != sizeof(Bits)) return false;
    move_each<Bits, Stores>(
        {static_cast<const std::uintptr_t*>(where.ptr), static_cast<std::size_t>(where.size)},
        static_cast<const bool*>(chosen.ptr), static_cast<std::byte*>(own.ptr));
    return true;
  };
  if (!(as(std::uint8_t{}) || as(std::uint16_t{}) || as(std::uint32_t{}) || as(std::uint64_t{}) ||
        as(Bits128{})))
    throw Error(ErrorKind::invalid_argument, "no instruction moves ", own.itemsize, " bytes");
}

}  // namespace

void bind_bridge_elements(py::module_& module) {
  module.def("load_elements", move<false>);
  module.def("store_elements", move<true>);
}

}  // namespace symmem::bindings

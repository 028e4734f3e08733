// A CPU allocation that is lent to a process outside any group. symmem/_torch/lending does the
// talking.
#include <pybind11/stl.h>

#include "bindings/heaps.hpp"
#include "host/endpoint.hpp"

namespace symmem::bindings {
namespace {

/// The owner's side, until the borrower holds the block.
struct Offer {
  Pin pin;
  RemoteKey key;
};

std::unique_ptr<Offer> offer(std::uintptr_t address) {
  const Lease lease = DeviceHeap::find_on_cpu(reinterpret_cast<const void*>(address));
  if (!lease) throw Error(ErrorKind::stale_handle, "the tensor has been released");
  return std::make_unique<Offer>(Pin(lease, {PinRecord::Holder::message, ""}),
                                 lease.heap().remote_key(lease));
}

/// The borrower's side: `nbytes` of the block, from `offset`.
class Loan {
 public:
  Loan(std::shared_ptr<host::Endpoint> endpoint, std::shared_ptr<host::Peer> owner,
       const std::array<std::uint64_t, 4>& key, std::size_t offset, std::size_t nbytes)
      : endpoint_(std::move(endpoint)),
        owner_(std::move(owner)),
        hold_(std::make_unique<host::Hold>(*owner_, endpoint_->id(),
                                           std::bit_cast<host::Location>(key))),
        bytes_(hold_->base() + offset, nbytes) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  ~Loan() {
    if (endpoint_->inherited()) {
      std::ignore = hold_.release();  // It is the parent's.
      return;
    }
    hold_.reset();
    owner_.reset();
    endpoint_->notice_deaths();  // After the last loan, this lets go of the owner's heap.
  }

  [[nodiscard]] std::span<std::byte> bytes() const noexcept { return bytes_; }

 private:
  const std::shared_ptr<host::Endpoint> endpoint_;
  std::shared_ptr<host::Peer> owner_;
  std::unique_ptr<host::Hold> hold_;
  const std::span<std::byte> bytes_;
};

}  // namespace

void bind_loans(py::module_& module) {
  py::class_<Offer>(module, "Offer")
      .def(py::init(&offer))
      .def_property_readonly("key", [](const Offer& of) { return of.key.words; });

  py::class_<Loan>(module, "Loan", py::buffer_protocol())
      .def(py::init<std::shared_ptr<host::Endpoint>, std::shared_ptr<host::Peer>,
                    std::array<std::uint64_t, 4>, std::size_t, std::size_t>())
      .def_buffer([](const Loan& of) {
        return py::buffer_info(reinterpret_cast<std::uint8_t*>(of.bytes().data()),
                               std::ssize(of.bytes()));
      });
}

}  // namespace symmem::bindings

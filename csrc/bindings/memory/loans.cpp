// Lends a CPU allocation to a process outside any group. Python carries the messages.
#include <pybind11/stl.h>

#include "bindings/memory/heaps.hpp"
#include "bindings/python/errors.hpp"
#include "host/endpoint.hpp"

namespace symmem::bindings {
namespace {

/// The owner's side of a loan, which pins the block until the borrower holds it.
struct Offer {
  Pin pin;
  RemoteKey key;
};

std::unique_ptr<Offer> offer(std::uintptr_t address) {
  const Lease lease = DeviceHeap::find_on_cpu(pointer_to(address));
  if (!lease) throw Error(ErrorKind::stale_handle, "the tensor has been released");
  return std::make_unique<Offer>(Pin(lease, {PinRecord::HolderKind::message, ""}),
                                 lease.heap().remote_key(lease));
}

/// The borrower's side of a loan, which holds `nbytes` of the block, from `offset`.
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

/// The receiver's side of a PassedOn. It keeps the descriptor, so as to pass the block on again.
class PassedLoan {
 public:
  PassedLoan(int fd, std::size_t offset, std::size_t nbytes)
      : file_(host::Descriptor::duplicate(fd)),
        skipped_(offset % host::page_size()),
        mapped_(file_, offset - skipped_, skipped_ + nbytes) {}

  [[nodiscard]] std::span<std::byte> bytes() const noexcept {
    return std::span(mapped_.base(), mapped_.size()).subspan(skipped_);
  }

 private:
  const host::SharedFile file_;
  const std::size_t skipped_;
  const host::MappedBlocks mapped_;
};

template <class Lent>
py::buffer_info buffer_of(const Lent& lent) {
  return {reinterpret_cast<std::uint8_t*>(lent.bytes().data()), std::ssize(lent.bytes())};
}

}  // namespace

void bind_loans(py::module_& module) {
  py::class_<Offer>(module, "Offer")
      .def(py::init(&offer))
      .def_property_readonly("key", [](const Offer& of) { return of.key.words; });

  py::class_<Loan>(module, "Loan", py::buffer_protocol())
      .def(py::init<std::shared_ptr<host::Endpoint>, std::shared_ptr<host::Peer>,
                    std::array<std::uint64_t, 4>, std::size_t, std::size_t>())
      .def_buffer([](const Loan& of) { return buffer_of(of); });

  py::class_<host::PassedOn>(module, "PassedOn")
      .def(py::init([](std::uintptr_t address, std::size_t nbytes) {
        return host::MappedBlocks::pass_on(pointer_to(address), nbytes);
      }))
      .def_property_readonly("fd", [](const host::PassedOn& of) { return of.file.fd(); })
      .def_readonly("offset", &host::PassedOn::offset);

  py::class_<PassedLoan>(module, "PassedLoan", py::buffer_protocol())
      .def(py::init<int, std::size_t, std::size_t>())
      .def_buffer([](const PassedLoan& of) { return buffer_of(of); });

  module.def("is_in_a_cpu_heap", [](std::uintptr_t address) {
    return host::MappedBlocks::contains(pointer_to(address));
  });
}

}  // namespace symmem::bindings

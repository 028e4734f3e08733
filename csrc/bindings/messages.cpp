// Point-to-point messages for the process-group backend.
#include <pybind11/stl.h>

#include "bindings/caller.hpp"
#include "bindings/errors.hpp"
#include "bindings/heaps.hpp"
#include "host/node.hpp"
#include "ops/messenger.hpp"

namespace symmem::bindings {
namespace {

using ops::Messenger;
using Ticket = Messenger::Ticket;

Error as_error(py::handle exception) {
  return to_error(exception).value_or(Error(ErrorKind::usage, to_string(py::repr(exception))));
}

py::object as_exception(const Error& error) {
  set_python_error(error);
  return py::error_already_set().value();
}

/// Python's end of a Messenger. Closing it unmaps the file as soon as no thread is waiting in it.
/// The GIL guards its members.
class MessengerOwner {
 public:
  MessengerOwner(std::shared_ptr<host::Node> node, std::vector<std::shared_ptr<host::Peer>> peers,
                 int fd, DeviceHeap& accountant)
      : node_(std::move(node)),
        accountant_(accountant),
        workspace_(static_cast<std::ptrdiff_t>(Messenger::bytes_per_rank(peers.size()))),
        messenger_(std::make_shared<Messenger>(std::move(peers),
                                               host::SharedFile(host::Descriptor::duplicate(fd)))) {
    accountant_.add_overhead(workspace_);
  }
  MessengerOwner(const MessengerOwner&) = delete;
  MessengerOwner& operator=(const MessengerOwner&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only if a few bytes cannot be allocated.
  ~MessengerOwner() { close(Error(ErrorKind::invalid_argument, "the group has been destroyed")); }

  void send(Ticket ticket, int peer, std::int64_t tag, std::uintptr_t address, std::size_t nbytes) {
    postable().send(ticket, peer, tag, memory(address, nbytes));
  }

  void receive(Ticket ticket, std::optional<int> peer, std::int64_t tag, std::uintptr_t address,
               std::size_t nbytes) {
    postable().receive(ticket, peer.value_or(Messenger::kAnyRank), tag, memory(address, nbytes));
  }

  bool wait(Ticket ticket, double timeout) {
    const std::shared_ptr<Messenger> messenger = open();
    PythonCaller caller{Seconds(timeout)};
    return !messenger || messenger->wait(ticket, caller);
  }

  bool serve() {
    const std::shared_ptr<Messenger> messenger = open();
    Background caller{std::chrono::hours(1)};
    return messenger && messenger->serve(caller);
  }

  void withdraw(Ticket ticket, py::handle why) {
    if (open()) messenger_->withdraw(ticket, as_error(why));
  }

  py::list take_outcomes() {
    py::list outcomes;
    for (const auto& [ticket, peer, error] :
         open() ? messenger_->take_outcomes() : std::exchange(last_outcomes_, {})) {
      outcomes.append(py::make_tuple(ticket, peer, error ? as_exception(*error) : py::none()));
    }
    return outcomes;
  }

  void close(const Error& why) {
    if (!open()) return;
    messenger_->leave(why);
    last_outcomes_ = messenger_->take_outcomes();
    messenger_.reset();
    accountant_.add_overhead(-workspace_);
    std::exchange(node_, nullptr)->notice_deaths();
  }

 private:
  /// Signals reach only the main thread, so this one need not take the GIL to look for them.
  struct Background final : Caller {
    explicit Background(Seconds timeout) : Caller(timeout), python(timeout) { python.will_block(); }
    PythonCaller python;
  };

  static std::span<std::byte> memory(std::uintptr_t address, std::size_t nbytes) {
    if (address == 0 && nbytes != 0) {
      throw Error(ErrorKind::invalid_argument, "tensor has no memory of its own");
    }
    return {reinterpret_cast<std::byte*>(address), nbytes};  // NOLINT(performance-no-int-to-ptr)
  }

  [[nodiscard]] std::shared_ptr<Messenger> open() const {
    return messenger_ && !messenger_->inherited() ? messenger_ : nullptr;
  }

  [[nodiscard]] Messenger& postable() const {
    if (!open()) throw Error(ErrorKind::invalid_argument, "the group has been destroyed");
    return *messenger_;
  }

  std::shared_ptr<host::Node> node_;
  Heap& accountant_;
  std::ptrdiff_t workspace_;
  std::shared_ptr<Messenger> messenger_;
  std::vector<Messenger::Outcome> last_outcomes_;
};

/// A SharedFile under a type of its own, since a C++ type has one Python class.
struct MessageFile {
  explicit MessageFile(std::size_t ranks) : file(Messenger::create_file(ranks)) {}
  host::SharedFile file;
};

}  // namespace

void bind_messages(py::module_& module) {
  const py::module_ messages = module.def_submodule("messages");

  py::class_<MessageFile>(messages, "File")
      .def(py::init<std::size_t>())
      .def_property_readonly("fd", [](const MessageFile& of) { return of.file.fd(); });

  py::class_<MessengerOwner>(messages, "Messenger")
      .def(py::init<std::shared_ptr<host::Node>, std::vector<std::shared_ptr<host::Peer>>, int,
                    DeviceHeap&>())
      .def("send", &MessengerOwner::send)
      .def("receive", &MessengerOwner::receive)
      .def("wait", &MessengerOwner::wait)
      .def("serve", &MessengerOwner::serve)
      .def("withdraw", &MessengerOwner::withdraw)
      .def("take_outcomes", &MessengerOwner::take_outcomes)
      .def("close", [](MessengerOwner& owner, py::handle why) { owner.close(as_error(why)); });
}

}  // namespace symmem::bindings

// Point-to-point messages for the process-group backend.
#include <pybind11/stl.h>

#include "bindings/caller.hpp"
#include "bindings/errors.hpp"
#include "bindings/heaps.hpp"
#include "host/endpoint.hpp"
#include "p2p/engine.hpp"

namespace symmem::bindings {
namespace {

using p2p::Engine;
using RequestId = Engine::RequestId;

Error as_error(py::handle exception) {
  return to_error(exception).value_or(Error(ErrorKind::usage, to_string(py::repr(exception))));
}

py::object as_exception(const Error& error) {
  set_python_error(error);
  return py::error_already_set().value();
}

/// Python's end of an Engine. Closing it unmaps the file as soon as no thread is waiting in it.
/// The GIL guards its members.
class EngineOwner {
 public:
  EngineOwner(std::shared_ptr<host::Endpoint> endpoint,
              std::vector<std::shared_ptr<host::Peer>> peers, int fd, DeviceHeap& accountant)
      : endpoint_(std::move(endpoint)),
        accountant_(accountant),
        workspace_(static_cast<std::ptrdiff_t>(Engine::bytes_per_rank(peers.size()))),
        engine_(std::make_shared<Engine>(std::move(peers),
                                         host::SharedFile(host::Descriptor::duplicate(fd)))) {
    accountant_.add_overhead(workspace_);
  }
  EngineOwner(const EngineOwner&) = delete;
  EngineOwner& operator=(const EngineOwner&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only if a few bytes cannot be allocated.
  ~EngineOwner() { close(Error(ErrorKind::invalid_argument, "the group has been destroyed")); }

  void send(RequestId request, int peer, std::int64_t tag, std::uintptr_t address,
            std::size_t nbytes) {
    postable().send(request, peer, tag, memory(address, nbytes));
  }

  void receive(RequestId request, std::optional<int> peer, std::int64_t tag, std::uintptr_t address,
               std::size_t nbytes) {
    postable().receive(request, peer.value_or(p2p::kAnyRank), tag, memory(address, nbytes));
  }

  bool wait(RequestId request, double timeout) {
    const std::shared_ptr<Engine> engine = open();
    PythonCaller caller{Seconds(timeout)};
    return !engine || engine->wait(request, caller);
  }

  bool serve() {
    const std::shared_ptr<Engine> engine = open();
    Background caller{std::chrono::hours(1)};
    return engine && engine->serve(caller);
  }

  void withdraw(RequestId request, py::handle why) {
    if (open()) engine_->withdraw(request, as_error(why));
  }

  py::list take_completions() {
    py::list completions;
    for (const auto& [request, peer, error] :
         open() ? engine_->take_completions() : std::exchange(last_completions_, {})) {
      completions.append(py::make_tuple(request, peer, error ? as_exception(*error) : py::none()));
    }
    return completions;
  }

  void close(const Error& why) {
    if (!open()) return;
    engine_->leave(why);
    last_completions_ = engine_->take_completions();
    engine_.reset();
    accountant_.add_overhead(-workspace_);
    std::exchange(endpoint_, nullptr)->notice_deaths();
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

  [[nodiscard]] std::shared_ptr<Engine> open() const {
    return engine_ && !engine_->inherited() ? engine_ : nullptr;
  }

  [[nodiscard]] Engine& postable() const {
    if (!open()) throw Error(ErrorKind::invalid_argument, "the group has been destroyed");
    return *engine_;
  }

  std::shared_ptr<host::Endpoint> endpoint_;
  Heap& accountant_;
  std::ptrdiff_t workspace_;
  std::shared_ptr<Engine> engine_;
  std::vector<Engine::Completion> last_completions_;
};

/// A SharedFile under a type of its own, since a C++ type has one Python class.
struct RingFile {
  explicit RingFile(std::size_t ranks) : file(Engine::create_file(ranks)) {}
  host::SharedFile file;
};

}  // namespace

void bind_p2p(py::module_& module) {
  const py::module_ submodule = module.def_submodule("p2p");

  py::class_<RingFile>(submodule, "File")
      .def(py::init<std::size_t>())
      .def_property_readonly("fd", [](const RingFile& of) { return of.file.fd(); });

  py::class_<EngineOwner>(submodule, "Engine")
      .def(py::init<std::shared_ptr<host::Endpoint>, std::vector<std::shared_ptr<host::Peer>>, int,
                    DeviceHeap&>())
      .def("send", &EngineOwner::send)
      .def("receive", &EngineOwner::receive)
      .def("wait", &EngineOwner::wait)
      .def("serve", &EngineOwner::serve)
      .def("withdraw", &EngineOwner::withdraw)
      .def("take_completions", &EngineOwner::take_completions)
      .def("close", [](EngineOwner& owner, py::handle why) { owner.close(as_error(why)); });
}

}  // namespace symmem::bindings

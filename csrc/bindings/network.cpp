#include "bindings/network.hpp"

#include <pybind11/stl.h>

#include "bindings/errors.hpp"
#include "bindings/tensors.hpp"

namespace symmem::bindings {
namespace {

/// Its buffers are torch's tensors, which Gloo can keep for as long as it likes.
class PythonNetwork final : public engine::Network {
 public:
  explicit PythonNetwork(py::object hosts) : hosts_(std::move(hosts)) {}

  std::shared_ptr<std::byte> allocate(std::size_t nbytes) override {
    std::erase_if(lent_, [](const Lent& each) { return each.owner.expired(); });
    std::shared_ptr<void> owner;
    in_python([&] {
      const py::object tensor = hosts_.get().attr("buffer")(nbytes);
      auto* data = reinterpret_cast<std::byte*>(tensor.attr("data_ptr")().cast<std::uintptr_t>());
      owner = SharedObject(tensor).owner();
      lent_.push_back({owner, tensor, {data, nbytes}});
    });
    return {owner, lent_.back().memory.data()};
  }

  void all_reduce(Buffer data, const engine::Combiner& combiner, Caller& caller) override {
    in_python([&] {
      const py::handle dtype = static_cast<const Dtype*>(combiner.type)->torch_dtype;
      in_place("all_reduce", data, caller, dtype, engine::name_of(combiner.reduction));
    });
  }

  void broadcast(Buffer data, std::size_t root, Caller& caller) override {
    in_python([&] { in_place("broadcast", data, caller, root); });
  }

  void all_gather(Buffer rows, Caller& caller) override {
    in_python([&] { in_place("all_gather", rows, caller); });
  }

  void all_to_all(Buffer out, Buffer input, const std::vector<std::size_t>& out_sizes,
                  const std::vector<std::size_t>& input_sizes, Caller& caller) override {
    in_python([&] {
      hosts_.get().attr("all_to_all")(tensor_of(out), tensor_of(input), out_sizes, input_sizes,
                                      caller.timeout().count());
    });
  }

 private:
  struct Lent {
    std::weak_ptr<void> owner;
    py::handle tensor;
    Buffer memory;
  };

  [[nodiscard]] py::object tensor_of(Buffer data) const {
    const Lent& whole = *std::ranges::find_if(lent_, [&](const Lent& each) {
      return each.memory.begin() <= data.begin() && data.end() <= each.memory.end();
    });
    return whole.tensor.attr("narrow")(0, data.begin() - whole.memory.begin(), data.size());
  }

  template <class... Terms>
  void in_place(const char* method, Buffer data, Caller& caller, const Terms&... terms) {
    hosts_.get().attr(method)(tensor_of(data), terms..., caller.timeout().count());
  }

  std::vector<Lent> lent_;  // It needs no lock: a group runs one collective at a time.
  const SharedObject hosts_;
};

class PythonMessages final : public engine::Messages {
 public:
  PythonMessages(int rank, int size, py::object carrier)
      : Messages(rank, size), carrier_(std::move(carrier)) {}

  void close(const Error& why) override { end_all("close", why); }

 private:
  void start(Id id, const engine::Message& message) override {
    in_python([&] {
      const auto peer = message.peer == p2p::kAnyRank ? std::nullopt : std::optional(message.peer);
      const auto memory = py::memoryview::from_memory(
          message.buffer.data() ? message.buffer.data() : static_cast<void*>(this),
          std::ssize(message.buffer));
      const py::cpp_function finished([self = weak_from_this(), id](int source, py::handle error) {
        if (const auto messages = self.lock()) {
          messages->complete(id, source,
                             error.is_none() ? std::nullopt : std::optional(as_error(error)));
        }
      });
      carrier_.get().attr("start")(message.sending, memory, peer, message.tag, finished);
    });
  }

  // Gloo cannot take one message back. It can only close its connections, which ends them all.
  void withdraw(Id /*id*/, const Error& why) override { end_all("sever", why); }

  void end_all(const char* method, const Error& why) {
    const Gil gil;
    try {
      carrier_.get().attr(method)(as_exception(why));
    } catch (py::error_already_set& raised) {
      return raised.discard_as_unraisable(carrier_.get().cast<py::object>());
    }
    fail_all(why);
  }

  const SharedObject carrier_;
};

}  // namespace

std::unique_ptr<engine::Network> network_over(py::object hosts) {
  return std::make_unique<PythonNetwork>(std::move(hosts));
}

std::shared_ptr<engine::Messages> messages_over(int rank, int size, py::object carrier) {
  return std::make_shared<PythonMessages>(rank, size, std::move(carrier));
}

}  // namespace symmem::bindings

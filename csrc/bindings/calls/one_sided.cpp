// The one-sided calls of symmem.ops, and the signals of a Handle. Each takes the arguments of its
// namesake there, all by position.
#include <pybind11/stl.h>

#include "bindings/calls/words.hpp"
#include "bindings/memory/handles.hpp"
#include "bindings/movers/mover.hpp"
#include "bindings/python/eager.hpp"
#include "signals/host_words.hpp"

namespace symmem::bindings {
namespace {

using signals::Update;

void expect_arguments(Objects given, std::size_t count) {
  if (given.size() != count) throw Error(ErrorKind::wrong_type, "expected ", count, " arguments");
}

/// The native handle lasts as long as `hdl`, which owns it.
const Handle& native_handle(py::handle hdl) {
  static PyObject* const attribute = PyUnicode_InternFromString("_native");
  if (const auto* native = instance_of<Handle>(py::getattr(hdl, attribute, py::none())))
    return *native;
  throw Error(ErrorKind::wrong_type, "hdl must be a symmem.Handle, not ",
              to_string(py::type::handle_of(hdl).attr("__name__")));
}

/// A copy between a local tensor and a peer's counterpart, whose arguments have been checked.
struct CheckedCopy {
  /// `hdl` is a symmem.Handle. `offset` is in elements, from the handle's own.
  CheckedCopy(py::handle tensor, py::handle hdl, py::handle rank, py::handle offset, bool is_put)
      : sending(is_put),
        local(read_plain_tensor(tensor, sending ? "src" : "dst")),
        handle(native_handle(hdl)),
        peer(handle.to_rank(rank, "peer")) {
    const char* name = sending ? "src" : "dst";
    const std::int64_t elements = to_integer(offset, "offset");
    const std::size_t itemsize = local.tensor.type()->itemsize;
    if (elements < 0) throw Error(ErrorKind::invalid_argument, "offset is negative: ", elements);
    if (static_cast<std::size_t>(elements) > AllocationRequest::kMaxBytes / itemsize)
      throw Error(ErrorKind::invalid_argument, "offset is too large: it overflows a size in bytes");
    start = handle.offset + (static_cast<std::size_t>(elements) * itemsize);
    if (const std::size_t end = start + local.tensor.nbytes(); end > handle.buffer_size) {
      throw Error(ErrorKind::invalid_argument, name, " and offset reach bytes ", start, " to ", end,
                  ", but the buffer has ", handle.buffer_size);
    }
    lease = handle.lease();
    mover().check_operand(tensor, local, name);
  }

  [[nodiscard]] const Mover& mover() const noexcept { return *DeviceHeap::of(lease).mover; }

  void run() const {
    mover().copy({sending, local.tensor.operand(), lease, handle.rendezvous(lease), peer, start});
  }

  const bool sending;
  const PlainTensor local;
  const Handle& handle;
  const std::size_t peer;
  std::size_t start;  ///< In bytes, from the allocation's start.
  Lease lease;
};

/// A tensor that is not on the CPU goes through Python, which stages it if the handle is there.
bool is_plain_transfer(Objects given) {
  static PyObject* const is_cpu = PyUnicode_InternFromString("is_cpu");
  return !given.empty() && is_plain(given.first(1)) &&
         py::getattr(given[0], is_cpu).ptr() == Py_True;
}

/// `given` is a native Handle, the peer unless it is a barrier, the channel and `timeout_ms`.
template <capi::Signal kKind>
py::object signal_on_pad(Objects given) {
  constexpr bool kHasPeer = kKind != capi::Signal::barrier;
  expect_arguments(given, kHasPeer ? 4 : 3);
  const auto& handle = py::handle(given[0]).cast<const Handle&>();
  const std::size_t peer =
      kHasPeer ? handle.to_rank(given[1], kKind == capi::Signal::put ? "dst_rank" : "src_rank") : 0;
  const std::int64_t channel = to_integer(given.last(2)[0], "channel");
  const Seconds timeout = handle.to_timeout(given.back());
  const Lease lease = handle.lease();
  DeviceHeap::of(lease).mover->signal({kKind, lease, handle.rendezvous(lease), channel, peer},
                                      timeout);
  return py::none();
}

Update read_signal(const Word& flag, py::handle value, py::handle op) {
  static constexpr std::array<std::string_view, 2> kOps{"set", "add"};
  const bool adds = to_choice(op, "op", kOps, "set or add") == 1;
  return {adds ? Update::Kind::add : Update::Kind::set, flag.to_bits(value, "value", adds)};
}

void send_signal(const Word& flag, std::size_t peer, const Update& update) {
  flag.mover().update(flag.place, flag.dtype->itemsize, peer, update, nullptr);
}

template <bool kSending>
py::object put_or_get(Objects given) {
  expect_arguments(given, 4);
  CheckedCopy(given[0], given[1], given[2], given[3], kSending).run();
  if (!kSending) bump_version(given[0]);
  return py::none();
}

py::object signal_flag(Objects given) {
  expect_arguments(given, 5);
  const Word flag(given[0], Word::Role::flag, group_if_known(given[4]));
  const Update update = read_signal(flag, given[1], given[3]);
  send_signal(flag, flag.to_rank(given[2]), update);
  return py::none();
}

py::object put_with_signal(Objects given) {
  expect_arguments(given, 7);
  const CheckedCopy transfer(given[0], given[1], given[2], given[5], /*is_put=*/true);
  const Word flag(given[3], Word::Role::flag,
                  transfer.handle.rendezvous(transfer.lease).group.get());
  const Update update = read_signal(flag, given[4], given[6]);
  if (&flag.mover() != &transfer.mover())
    throw Error(ErrorKind::invalid_argument, "flag and hdl are on different devices");
  flag.mover().check_update(flag.place, transfer.peer, update.kind);
  transfer.run();
  send_signal(flag, transfer.peer, update);
  return py::none();
}

/// The timeout is None or a float.
py::object wait_until(Objects given) {
  static constexpr auto kNames =
      std::apply([](auto... names) { return std::array{std::string_view(names)...}; },
                 std::to_array(signals::kComparisonNames));
  expect_arguments(given, 4);
  const Word flag(given[0], Word::Role::flag);
  const signals::Condition condition{static_cast<signals::Condition::Comparison>(to_choice(
                                         given[1], "cmp", kNames, "==, !=, <, <=, > or >=")),
                                     flag.is_signed(), flag.to_bits(given[2], "value")};
  const Seconds timeout =
      given[3] == Py_None ? flag.place.timeout : Seconds(py::handle(given[3]).cast<double>());
  flag.mover().wait(flag.place, condition, timeout);
  return py::none();
}

template <Update::Kind kKind>
py::object update_word(Objects given) {
  constexpr bool kCompares = kKind == Update::Kind::compare_swap;
  expect_arguments(given, kCompares ? 5 : 4);
  const Objects last = given.last(3);
  const Word word(given[0], Word::Role::word, group_if_known(last[2]));
  const std::uint64_t expected = kCompares ? word.to_bits(given[1], "expected") : 0;
  const Update update{kKind, word.to_bits(last[0], "value", kKind == Update::Kind::fetch_add),
                      expected};
  const std::size_t peer = word.to_rank(last[1]);
  ResultTensor old = word.mover().make_result(*word.dtype, std::nullopt, given[0]);
  word.mover().update(word.place, word.dtype->itemsize, peer, update, old.data);
  return std::move(old.tensor);
}

/// The allocation at an address, for interpreted kernels, which have addresses and no tensors.
struct LocatedAllocation {
  std::uintptr_t address;  ///< Where the allocation starts.
  std::size_t nbytes;
  std::size_t pad_offset;
  std::size_t pad_size;
  py::str site;
  std::optional<Handle> handle;
};

std::optional<LocatedAllocation> find_in_world(std::uintptr_t address) {
  const Group* world = group_if_known(py::none());
  const SymmetricAddress place = DeviceHeap::find_place(pointer_to(address), world);
  if (!place.lease) return std::nullopt;
  LocatedAllocation found{address - place.offset,           place.lease->nbytes,
                          place.lease->pad_offset(),        place.lease->pad_size,
                          to_str(place.lease->origin.site), std::nullopt};
  if (world && place.rendezvous) found.handle.emplace(place.lease, *place.rendezvous, *world, 0);
  return found;
}

}  // namespace

void bind_one_sided(py::module_& module) {
  using enum Update::Kind;
  py::module_ submodule = module.def_submodule("one_sided");
  define_fast<signal_on_pad<capi::Signal::barrier>>(submodule, "barrier");
  define_fast<signal_on_pad<capi::Signal::put>>(submodule, "put_signal");
  define_fast<signal_on_pad<capi::Signal::wait>>(submodule, "wait_signal");
  define_fast<put_or_get<true>, is_plain_transfer>(submodule, "put");
  define_fast<put_or_get<false>, is_plain_transfer>(submodule, "get");
  define_fast<signal_flag>(submodule, "signal");
  define_fast<put_with_signal, is_plain_transfer>(submodule, "put_with_signal");
  define_fast<wait_until>(submodule, "wait_until");
  define_fast<update_word<fetch_add>>(submodule, "atomic_fetch_add");
  define_fast<update_word<swap>>(submodule, "atomic_swap");
  define_fast<update_word<compare_swap>>(submodule, "atomic_compare_swap");

  py::class_<LocatedAllocation>(submodule, "LocatedAllocation")
      .def_readonly("address", &LocatedAllocation::address)
      .def_readonly("nbytes", &LocatedAllocation::nbytes)
      .def_readonly("pad_offset", &LocatedAllocation::pad_offset)
      .def_readonly("pad_size", &LocatedAllocation::pad_size)
      .def_readonly("site", &LocatedAllocation::site)
      .def_readonly("handle", &LocatedAllocation::handle);
  submodule.def("find_in_world", find_in_world);
  submodule.def("lost_sharers",
                [](const Handle& handle) { return signals::lost_sharers(handle.lease()); });
}

}  // namespace symmem::bindings

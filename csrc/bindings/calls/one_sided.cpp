// The one-sided calls of symmem.ops. Each takes the arguments of its namesake there, all by
// position.
#include <pybind11/stl.h>

#include "bindings/calls/transfers.hpp"
#include "bindings/calls/words.hpp"
#include "bindings/python/caller.hpp"
#include "bindings/python/eager.hpp"
#include "bindings/python/site.hpp"
#include "signals/device_words.hpp"
#include "signals/host_words.hpp"

namespace symmem::bindings {
namespace {

using signals::Update;

void expect_arguments(Objects given, std::size_t count) {
  if (given.size() != count) throw Error(ErrorKind::wrong_type, "expected ", count, " arguments");
}

/// Calls `action` with the word, without the GIL.
template <class Action>
void on_device(const Word& word, Seconds timeout, const Action& action) {
  const std::shared_ptr<const Gpu> gpu = Gpu::running();
  nvshmem::Stream stream = gpu->current_stream();
  const char* site = site_or_unknown();
  PythonCaller caller(timeout);
  action(signals::DeviceWord(word.place, stream, site, caller));
}

Update read_signal(const Word& flag, py::handle value, py::handle op) {
  static constexpr std::array<std::string_view, 2> kOps{"set", "add"};
  const bool adds = to_choice(op, "op", kOps, "set or add") == 1;
  return {adds ? Update::Kind::add : Update::Kind::set, flag.to_bits(value, "value", adds)};
}

void send_signal(const Word& flag, std::size_t peer, const Update& update) {
  if (!flag.on_gpu()) {
    signals::update_on_host(flag.place, flag.dtype->itemsize, peer, update);
    return;
  }
  on_device(flag, flag.place.timeout, [&](const signals::DeviceWord& word) {
    word.update(flag.dtype->itemsize, peer, update, nullptr);
  });
}

template <bool kSending>
py::object put_or_get(Objects given) {
  expect_arguments(given, 4);
  Transfer(given[0], given[1], given[2], given[3], kSending).run();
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
  const Transfer transfer(given[0], given[1], given[2], given[5], /*sending=*/true);
  const Word flag(given[3], Word::Role::flag, &transfer.group());
  const Update update = read_signal(flag, given[4], given[6]);
  if (flag.on_gpu() != transfer.on_gpu())
    throw Error(ErrorKind::invalid_argument, "flag and hdl are on different devices");
  if (flag.on_gpu()) {
    on_device(flag, flag.place.timeout,
              [&](const signals::DeviceWord& word) { word.check(transfer.peer(), update.kind); });
  }
  transfer.run();
  send_signal(flag, transfer.peer(), update);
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
  if (flag.on_gpu()) {
    on_device(flag, timeout, [&](const signals::DeviceWord& word) { word.wait(condition); });
  } else {
    PythonCaller caller(timeout);
    signals::wait_on_host(flag.place, condition, caller);
  }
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
  const std::size_t size = word.dtype->itemsize;
  Result old(*word.dtype, std::nullopt, word.on_gpu() ? given[0] : nullptr);
  if (word.on_gpu()) {
    on_device(word, word.place.timeout, [&](const signals::DeviceWord& on_gpu) {
      on_gpu.update(size, peer, update, old.data);
    });
  } else {
    static_assert(std::endian::native == std::endian::little);
    const std::uint64_t bits = signals::update_on_host(word.place, size, peer, update);
    std::memcpy(old.data, &bits, size);
  }
  return std::move(old.tensor);
}

/// For interpreted kernels, which have addresses rather than tensors. It never communicates.
struct Found {
  std::uintptr_t address;  ///< Of the allocation.
  std::size_t nbytes;
  std::size_t pad_offset;
  std::size_t pad_size;
  py::str site;
  std::optional<Handle> handle;
};

std::optional<Found> find_in_world(std::uintptr_t address) {
  const Group* world = group_if_known(py::none());
  const Place place = DeviceHeap::find_place(reinterpret_cast<const void*>(address), world);
  if (!place.lease) return std::nullopt;
  Found found{address - place.offset,           place.lease->nbytes,
              place.lease->pad_offset(),        place.lease->pad_size,
              to_str(place.lease->origin.site), std::nullopt};
  if (world && place.rendezvous) found.handle.emplace(place.lease, *place.rendezvous, *world, 0);
  return found;
}

}  // namespace

void bind_one_sided(py::module_& module) {
  using enum Update::Kind;
  py::module_ submodule = module.def_submodule("one_sided");
  define_fast<put_or_get<true>>(submodule, "put");
  define_fast<put_or_get<false>>(submodule, "get");
  define_fast<signal_flag>(submodule, "signal");
  define_fast<put_with_signal>(submodule, "put_with_signal");
  define_fast<wait_until>(submodule, "wait_until");
  define_fast<update_word<fetch_add>>(submodule, "atomic_fetch_add");
  define_fast<update_word<swap>>(submodule, "atomic_swap");
  define_fast<update_word<compare_swap>>(submodule, "atomic_compare_swap");

  py::class_<Found>(submodule, "Found")
      .def_readonly("address", &Found::address)
      .def_readonly("nbytes", &Found::nbytes)
      .def_readonly("pad_offset", &Found::pad_offset)
      .def_readonly("pad_size", &Found::pad_size)
      .def_readonly("site", &Found::site)
      .def_readonly("handle", &Found::handle);
  submodule.def("find_in_world", find_in_world);
  submodule.def("lost_sharers",
                [](const Handle& handle) { return signals::lost_sharers(handle.lease()); });
}

}  // namespace symmem::bindings

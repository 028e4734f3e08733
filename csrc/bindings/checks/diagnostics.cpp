// Binds the journals from which Python makes phases and traces, and the labels of allocations.
#include <pybind11/stl.h>

#include "bindings/memory/heaps.hpp"
#include "bindings/memory/thread_state.hpp"
#include "bindings/python/errors.hpp"
#include "bindings/python/site.hpp"
#include "core/watch.hpp"

namespace symmem::bindings {
namespace {

/// The allocation that a view from a handle holds, the rank of the world whose memory the view
/// shows, and whether that is its signal pad.
using View = std::tuple<AllocationId, int, bool>;

std::optional<View> find_view(DeviceHeap& heap, std::uintptr_t address) {
  const std::optional<Counterpart> found = heap.counterpart_at(pointer_to(address));
  if (!found) return std::nullopt;
  return View{found->lease->id, found->rendezvous->group->world_rank(static_cast<int>(found->rank)),
              found->offset >= found->lease->pad_offset()};
}

const Labels& labels_of(const Lifetime& life) {
  static const Labels none;
  return life.origin.labels ? *life.origin.labels : none;
}

void bind_summary(py::module_& module) {
  py::class_<Moment>(module, "Moment")
      .def_readonly("nanoseconds", &Moment::nanoseconds)
      .def_readonly("step", &Moment::step);

  py::class_<Lifetime>(module, "Lifetime")
      .def_readonly("id", &Lifetime::id)
      .def_readonly("nbytes", &Lifetime::nbytes)
      .def_readonly("device", &Lifetime::device)
      .def_readonly("born", &Lifetime::born)
      .def_readonly("used", &Lifetime::used)
      .def_readonly("released", &Lifetime::released)
      .def_property_readonly("site", [](const Lifetime& of) { return to_str(of.origin.site); })
      .def_property_readonly("dtype", [](const Lifetime& of) { return of.origin.dtype; })
      .def_property_readonly("shape", [](const Lifetime& of) { return of.origin.shape; })
      .def_property_readonly("phase",
                             [](const Lifetime& of) { return to_str(labels_of(of).phase); })
      .def_property_readonly("stack",
                             [](const Lifetime& of) { return to_str(labels_of(of).stack); })
      .def_property_readonly("persistent",
                             [](const Lifetime& of) { return labels_of(of).persistent; })
      .def_property_readonly("use_site",
                             [](const Lifetime& of) { return text_or_none(of.last_use.site); })
      .def_property_readonly(
          "use_operation", [](const Lifetime& of) { return text_or_none(of.last_use.operation); });

  py::class_<Summary>(module, "Summary")
      .def_readonly("now", &Summary::now)
      .def_readonly("peak", &Summary::peak)
      .def_readonly("peak_active", &Summary::peak_active)
      .def_readonly("peak_reserved", &Summary::peak_reserved)
      .def_readonly("dropped", &Summary::dropped)
      .def("lives", [](const Summary& of) { return of.lives; })
      .def("levels", [](const Summary& of) {
        py::list levels;
        for (const auto& [nanoseconds, symmetric, ordinary, reserved] : of.levels) {
          levels.append(py::make_tuple(nanoseconds, symmetric, ordinary, reserved));
        }
        return levels;
      });
}

// No Python runs under a Watch's mutex: a collection there could release a tensor, and deadlock.
void bind_watch(py::module_& module) {
  py::class_<Watch>(module, "Watch")
      .def(py::init<std::size_t>())
      .def("seed", [](Watch& watch, DeviceHeap& heap) { watch.seed(heap.device(), heap.stats()); })
      .def("step",
           [](Watch& watch, const std::vector<BufferId>& used, std::string operation) {
             const Use use{find_site(), intern(std::move(operation))};
             watch.edit([&](Journal& journal) { journal.step(used, use); });
           })
      .def("begin",
           [](Watch& watch, BufferId id, std::size_t nbytes, std::string dtype,
              const std::vector<std::int64_t>& shape, std::string device) {
             Lifetime life{.id = id,
                           .nbytes = nbytes,
                           .device = std::move(device),
                           .origin = make_origin(intern(std::move(dtype)), shape)};
             watch.edit([&](Journal& journal) { journal.begin(std::move(life)); });
           })
      .def("resize",
           [](Watch& watch, BufferId id, std::size_t nbytes) {
             watch.edit([&](Journal& journal) { journal.resize(id, nbytes); });
           })
      .def("end", [](Watch& watch,
                     BufferId id) { watch.edit([&](Journal& journal) { journal.end(id); }); })
      .def("close", &Watch::close)
      .def("summary", &Watch::summary);
}

}  // namespace

void bind_diagnostics(py::module_& module) {
  py::module_ diagnostics = module.def_submodule("diagnostics");
  bind_summary(diagnostics);
  bind_watch(diagnostics);
  diagnostics.def("find_view", find_view);
  diagnostics.def("set_phase", [](const py::str& phase) { set_phase(to_string(phase)); });
  diagnostics.def("want_stacks", want_stacks);
}

}  // namespace symmem::bindings

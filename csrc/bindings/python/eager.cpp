#include "bindings/python/eager.hpp"

#include <pybind11/stl.h>

#include "bindings/memory/groups.hpp"
#include "bindings/python/errors.hpp"
#include "bindings/python/site.hpp"
#include "bindings/python/tensors.hpp"

namespace symmem::bindings {
namespace {

/// A global of one of torch's modules. Reading one costs a fifth of the cheapest call.
struct Variable {
  py::handle globals;
  py::handle name;

  [[nodiscard]] PyObject* value() const noexcept {
    return PyDict_GetItem(globals.ptr(), name.ptr());
  }
};
using GivenVariable = std::pair<py::dict, py::str>;

/// Python hands these over once. The references are never dropped.
struct {
  py::handle dispatch_modes;
  py::handle a_mode_traces;
  py::handle is_jit_tracing;
  Variable in_a_mode;  // It is also true for a mode that is off the stack, as in export.
  Variable profiling;
  Variable dual_level;  // -1 outside forward-mode AD.
  py::handle increment_version;
  Variable groups;
  py::handle default_group;  // The attribute of `groups` that holds the default group.
  py::handle requires_grad;
  py::handle resolve{};
  py::handle find_known{};
} torch_state;

/// Whether the context has an observer, which must see every call.
bool observed = false;

/// The default process group as it was last resolved, and an owned reference to its Group.
struct {
  std::uintptr_t process_group = 0;
  PyObject* group = nullptr;
  const Group* native = nullptr;
} last_world;

bool is_last_world(py::handle group) {
  if (!group.is_none() || !last_world.group) return false;
  const py::object current =
      py::getattr(torch_state.groups.value(), torch_state.default_group, py::none());
  return reinterpret_cast<std::uintptr_t>(current.ptr()) == last_world.process_group;
}

const Group* native_of(py::handle group) {
  return group.is_none() ? nullptr : group.cast<const GroupOwner&>().group.get();
}

bool is_true(PyObject* result) { return PyObject_IsTrue(steal(result).ptr()) == 1; }

Variable keep(GivenVariable given) { return {given.first.release(), given.second.release()}; }

void load_torch_state(py::object dispatch_modes, py::object a_mode_traces,
                      py::object is_jit_tracing, GivenVariable in_a_mode, GivenVariable profiling,
                      GivenVariable dual_level, py::object increment_version, GivenVariable groups,
                      py::str default_group) {
  torch_state = {dispatch_modes.release(),    a_mode_traces.release(),
                 is_jit_tracing.release(),    keep(std::move(in_a_mode)),
                 keep(std::move(profiling)),  keep(std::move(dual_level)),
                 increment_version.release(), keep(std::move(groups)),
                 default_group.release(),     PyUnicode_InternFromString("requires_grad")};
}

/// A function that calls `native` if nothing is watching, and otherwise `watched`.
py::object unless_watched(py::function native, py::function watched) {
  struct Choice {
    PlainTest is_plain = nullptr;
    py::handle native;
    py::handle watched;
  };
  const auto choose = [](PyObject* self, PyObject* const* given, Py_ssize_t count) {
    const auto& choice = *static_cast<const Choice*>(PyCapsule_GetPointer(self, nullptr));
    const Objects arguments{given, static_cast<std::size_t>(count)};
    return translating_errors([&] {
      const bool plain = !observed && (choice.is_plain ? choice.is_plain(arguments) : is_plain({}));
      return PyObject_Vectorcall((plain ? choice.native : choice.watched).ptr(), given,
                                 arguments.size(), nullptr);
    });
  };
  const PlainTest test = *py::capsule(native.attr("__self__")).get_pointer<PlainTest>();
  const char* name = intern(native.attr("__name__").cast<std::string>());
  return make_fast(name, choose, new Choice{test, native.release(), watched.release()});
}

}  // namespace

// Such functions are made at import and last for good, so their definitions are never freed.
py::object make_fast(const char* name, FastFunction function, const void* state) {
  auto* definition =
      new PyMethodDef{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
                      METH_FASTCALL, nullptr};
  return py::reinterpret_steal<py::object>(
      PyCFunction_NewEx(definition, py::capsule(state).ptr(), py::str("symmem").ptr()));
}

bool is_plain(Objects operands) {
  const auto is_set = [](const Variable& flag) { return flag.value() != Py_False; };
  const auto shows = [](py::handle sign) { return is_true(PyObject_CallNoArgs(sign.ptr())); };
  const auto needs_nothing = [](PyObject* each) {
    return is_exactly_tensor(each) &&
           !is_true(PyObject_GetAttr(each, torch_state.requires_grad.ptr()));
  };
  const bool in_a_mode = is_set(torch_state.in_a_mode) || shows(torch_state.dispatch_modes);
  return !is_set(torch_state.profiling) && !shows(torch_state.is_jit_tracing) &&
         !(in_a_mode && shows(torch_state.a_mode_traces)) &&
         (operands.empty() || PyLong_AsLong(torch_state.dual_level.value()) < 0) &&
         std::ranges::all_of(operands, needs_nothing);
}

void bump_version(py::handle tensor) {
  steal(PyObject_CallOneArg(torch_state.increment_version.ptr(), py::make_tuple(tensor).ptr()));
}

py::object resolve_group(py::handle group) {
  return is_last_world(group) ? py::reinterpret_borrow<py::object>(last_world.group)
                              : torch_state.resolve(group);
}

const Group* group_if_known(py::handle group) {
  return is_last_world(group) ? last_world.native : native_of(torch_state.find_known(group));
}

void bind_eager(py::module_& module) {
  module.def("load_torch_state", load_torch_state);
  module.def("set_group_resolver", [](py::function resolve, py::function find_known) {
    torch_state.resolve = resolve.release();
    torch_state.find_known = find_known.release();
  });
  module.def("remember_world", [](std::uintptr_t process_group, py::object group) {
    last_world.process_group = process_group;
    last_world.native = native_of(group);
    Py_XDECREF(std::exchange(last_world.group, group.is_none() ? nullptr : group.release().ptr()));
  });
  module.def("set_observed", [](bool on) { observed = on; });
  module.def("unless_watched", unless_watched);
  module.def("resolve_group", resolve_group);
  module.def("bump_version", bump_version);
  define_fast<is_plain>(module, "is_plain");
}

}  // namespace symmem::bindings

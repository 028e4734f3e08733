// The Python module that exposes symmem's backend for torch.distributed.
//
// Like allocator.cpp, this is compiled on the user's machine, for the installed torch.
#include <torch/csrc/Exceptions.h>

#include "torch/backend/backend.hpp"
#include "torch/backend/gloo.hpp"

namespace symmem::backend {
namespace {

py::object exception_of(const Work& work) {
  try {
    if (const std::exception_ptr error = work.exception()) std::rethrow_exception(error);
    return py::none();
  } catch (const EngineError& of_symmem) {
    of_symmem.set_error();
    return py::error_already_set().value();
  } catch (const std::exception& of_nccl) {
    return py::handle(PyExc_RuntimeError)(of_nccl.what());
  }
}

/// Implements `wait(timeout=None)` without pybind11, whose dispatch takes as long as a short wait.
PyObject* wait(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* names) noexcept {
  try {
    const Py_ssize_t named = names ? PyTuple_GET_SIZE(names) : 0;
    if (count + named > 1 || (named == 1 && PyUnicode_CompareWithASCIIString(
                                                PyTuple_GET_ITEM(names, 0), "timeout") != 0)) {
      throw py::type_error("wait() takes one argument, timeout");
    }
    const py::handle timeout = count + named == 1 ? *given : Py_None;
    if (!timeout.is_none() && !py::hasattr(timeout, "total_seconds"))
      throw py::type_error("timeout must be a timedelta");
    py::handle(self).cast<Work&>().wait_for(
        timeout.is_none() ? 0 : timeout.attr("total_seconds")().cast<double>());
    Py_RETURN_TRUE;
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

/// torch's own forms of these methods are deprecated, or cannot give their result to Python.
void bind_work(const py::module_& module) {
  py::class_<Work, c10d::Work, c10::intrusive_ptr<Work>> type(module, "Work");
  type.def("is_success", &Work::isSuccess)
      .def("source_rank", &Work::sourceRank)
      .def("result", &Work::result)
      .def("exception", exception_of);
  static PyMethodDef method{"wait", reinterpret_cast<PyCFunction>(wait),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
  type.attr("wait") = py::reinterpret_steal<py::object>(
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &method));
}

/// Returns false if a table is not the one that this was compiled for.
bool attach(std::uintptr_t engine, std::uintptr_t gpu) {
  table = reinterpret_cast<const capi::EngineTable*>(engine);
  gpu_table = reinterpret_cast<const capi::GpuTable*>(gpu);
  return table->version == capi::EngineTable::kVersion &&
         gpu_table->version == capi::GpuTable::kVersion;
}

}  // namespace

PYBIND11_MODULE(symmem_backend, module) {
  bind_work(module);
  py::cast(Work::done()).release();  // Its Python object lasts for good too.

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly("membership", &Backend::membership)
      .def_property_readonly("options", &Backend::getBackendOptions)
      // torch assumes that a CUDA backend which can split is NCCL, and calls this on non-members.
      .def("perform_nocolor_split", [](const Backend& /*self*/, const py::object& /*device*/) {});

  module.def("attach", attach);
  // The result is for _C.engine.Network, which takes the group over.
  module.def("share_gloo", [](c10d::Backend& group) {
    const auto* shared = new capi::Gloo{c10::intrusive_ptr<c10d::Backend>::reclaim_copy(&group)};
    return std::pair(reinterpret_cast<std::uintptr_t>(&gloo::kTable),
                     reinterpret_cast<std::uintptr_t>(shared));
  });
  module.def("create", [](const py::object& communicator, const py::object& gpu_group) {
    return c10::make_intrusive<Backend>(communicator, gpu_group);
  });
}

}  // namespace symmem::backend

// symmem as a backend of torch.distributed: the Python module that holds it.
//
// Like allocator.cpp, this is compiled on the user's machine, for the installed torch.
#include <c10/util/intrusive_ptr.h>
#include <pybind11/pybind11.h>

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

#include "torch/backend/backend.hpp"

namespace symmem::backend {
namespace {

py::object exception_of(const Work& work) {
  try {
    if (const std::exception_ptr failure = work.exception()) std::rethrow_exception(failure);
    return py::none();
  } catch (const Failure& failure) {
    failure.set_error();
    return py::error_already_set().value();
  }
}

py::list result_of(Work& work) {
  py::list tensors;
  for (const at::Tensor& tensor : work.result()) tensors.append(to_python(tensor));
  return tensors;
}

bool wait(Work& work, const py::object& timeout) {
  work.wait_for(timeout.is_none() ? 0 : timeout.attr("total_seconds")().cast<double>());
  return true;
}

/// False if the table is not the one that this was compiled for.
bool attach(std::uintptr_t address) {
  table = reinterpret_cast<const capi::EngineTable*>(address);
  return table->version == capi::EngineTable::kVersion;
}

}  // namespace

PYBIND11_MODULE(symmem_backend, module) {
  // torch's own forms of these are deprecated, or cannot give their result to Python.
  py::class_<Work, c10d::Work, c10::intrusive_ptr<Work>>(module, "Work")
      .def("wait", wait, py::arg("timeout") = py::none())
      .def("is_success", &Work::isSuccess)
      .def("source_rank", &Work::sourceRank)
      .def("result", result_of)
      .def("exception", exception_of);

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly("options", &Backend::getBackendOptions);

  module.def("attach", attach);
  module.def("create", [](const py::object& communicator) {
    return c10::make_intrusive<Backend>(communicator);
  });
}

}  // namespace symmem::backend

// symmem.empty as a C function, because a Python frame would cost a quarter of the whole call.
//
// It serves only the common case: a valid request to the open, local CPU heap. Everything else,
// including every mistake, goes to the Python function that it wraps.
#include "bindings/memory/heaps.hpp"
#include "bindings/memory/thread_state.hpp"
#include "bindings/python/eager.hpp"
#include "bindings/python/errors.hpp"
#include "bindings/python/tensors.hpp"

namespace symmem::bindings {
namespace {

/// What the fast path needs from Python. The GIL guards it, and its references are never dropped.
struct {
  DeviceHeap* heap = nullptr;
  py::handle general;
  py::handle cpu;
  py::handle default_dtype;
  py::handle function_modes;
  py::handle legacy_default_device;
} fast_path;

struct Shape {
  std::array<std::int64_t, 8> sizes{};
  std::size_t count = 0;

  /// Returns false if `items` is not a short run of plain integers.
  bool read(std::span<PyObject* const> items) noexcept {
    if (items.size() > sizes.size()) return false;
    for (PyObject* item : items) {
      int overflow = 0;  // The size is then -1, which is refused later.
      if (!PyLong_CheckExact(item)) return false;
      sizes[count++] = PyLong_AsLongLongAndOverflow(item, &overflow);
    }
    return true;
  }

  bool read_arguments(std::span<PyObject* const> arguments) noexcept {
    if (arguments.size() == 1 && (PyTuple_Check(arguments[0]) || PyList_Check(arguments[0]))) {
      return read(
          {PySequence_Fast_ITEMS(arguments[0]), static_cast<std::size_t>(Py_SIZE(arguments[0]))});
    }
    return !arguments.empty() && read(arguments);
  }
};

py::object call(py::handle function) { return steal(PyObject_CallNoArgs(function.ptr())); }

bool is_text(py::handle object, const char* text) noexcept {
  return PyUnicode_Check(object.ptr()) && PyUnicode_CompareWithASCIIString(object.ptr(), text) == 0;
}

bool means_cpu(py::handle device) {
  if (!device.is_none()) {
    return is_text(device, "cpu") ||
           (Py_TYPE(device.ptr()) == Py_TYPE(fast_path.cpu.ptr()) && device.equal(fast_path.cpu));
  }
  // A default device is a function mode; asking torch for it by name costs several allocations.
  return PyObject_Not(call(fast_path.function_modes).ptr()) == 1 &&
         (!fast_path.legacy_default_device ||
          is_text(call(fast_path.legacy_default_device), "cpu"));
}

/// Returns null if the call is not the common case.
py::object try_empty(PyObject* const* arguments, std::size_t positional, PyObject* keywords) {
  Shape shape;
  if (!fast_path.heap || !shape.read_arguments({arguments, positional})) return {};
  py::handle torch_dtype = Py_None;
  py::handle device = Py_None;
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    PyObject* value = arguments[positional + static_cast<std::size_t>(i)];
    if (is_text(PyTuple_GET_ITEM(keywords, i), "dtype")) {
      torch_dtype = value;
    } else if (is_text(PyTuple_GET_ITEM(keywords, i), "device")) {
      device = value;
    } else {
      return {};
    }
  }
  const Dtype* dtype =
      torch_dtype.is_none() ? find_dtype(call(fast_path.default_dtype)) : find_dtype(torch_dtype);
  if (!dtype || !dtype->exact || !means_cpu(device) || !is_plain({})) return {};
  const std::span<const std::int64_t> sizes(shape.sizes.data(), shape.count);
  const std::optional<std::size_t> nbytes = bytes_in(sizes, dtype->itemsize);
  DeviceHeap* heap = fast_path.heap;
  if (!nbytes || !heap || heap->inherited()) return {};

  Lease lease =
      heap->allocate_for_python(make_request(*heap, *nbytes, dtype->name.c_str(), sizes), nullptr);
  std::byte* data = lease.data();
  return make_tensor(std::move(lease), data, sizes, *dtype);
}

PyObject* empty(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count,
                PyObject* keywords) {
  const auto positional = static_cast<std::size_t>(count);
  return translating_errors([&] {
    py::object tensor = try_empty(arguments, positional, keywords);
    return tensor ? tensor.release().ptr()
                  : PyObject_Vectorcall(fast_path.general.ptr(), arguments, positional, keywords);
  });
}

/// The last three are functions of torch's. `legacy_default_device` is None where only a function
/// mode can choose the default device.
py::object accelerate_empty(py::function general, py::object cpu, py::object default_dtype,
                            py::object function_modes, py::object legacy_default_device) {
  static auto* const doc = new std::string;
  *doc = "empty(*size, dtype=None, device=None)\n--\n\n" + to_string(py::str(general.doc()));
  static PyMethodDef definition{"empty",
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(empty)),
                                METH_FASTCALL | METH_KEYWORDS, nullptr};
  definition.ml_doc = doc->c_str();

  fast_path.general = general.release();
  fast_path.cpu = cpu.release();
  fast_path.default_dtype = default_dtype.release();
  fast_path.function_modes = function_modes.release();
  if (!legacy_default_device.is_none())
    fast_path.legacy_default_device = legacy_default_device.release();
  return py::reinterpret_steal<py::object>(
      PyCFunction_NewEx(&definition, nullptr, py::str("symmem").ptr()));
}

}  // namespace

void bind_empty(py::module_& module) {
  module.def("accelerate_empty", accelerate_empty);
  module.def("set_local_cpu_heap", [](DeviceHeap* heap) { fast_path.heap = heap; });
}

}  // namespace symmem::bindings

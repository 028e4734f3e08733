#include "bindings/python/tensors.hpp"

#include <pybind11/stl.h>

#include <deque>

#include "bindings/memory/groups.hpp"
#include "bindings/memory/heaps.hpp"
#include "bindings/memory/thread_state.hpp"
#include "bindings/python/errors.hpp"

namespace symmem::bindings {
namespace {

std::deque<Dtype>& dtypes() {
  static auto* const all = new std::deque<Dtype>;
  return *all;
}

// Python hands these over once, right after the import. The references are never dropped.
const dlpack::ExchangeApi* api = nullptr;
py::handle tensor_type;

void load_torch_api(const py::capsule& capsule, py::type tensor) {
  tensor_type = tensor.release();

  const auto* table = capsule.get_pointer<const dlpack::ExchangeApi>();
  while (table && table->version.major != 1) table = table->previous;
  if (!table) throw Error(ErrorKind::backend_unavailable, "this torch does not speak DLPack 1");
  api = table;
}

engine::ElementType::Kind element_kind(std::uint8_t dlpack_code) noexcept {
  using enum engine::ElementType::Kind;
  using Type = dlpack::DataType;
  switch (dlpack_code) {
    case Type::kInt:
      return signed_integer;
    case Type::kUnsigned:
      return unsigned_integer;
    case Type::kBool:
      return boolean;
    case Type::kFloat:
      return floating;
    case Type::kBfloat:
      return bfloat;
    case Type::kComplex:
      return complex;
    default:
      return opaque;
  }
}

/// What a tensor's storage owns.
template <class Owned>
struct Exported {
  dlpack::ManagedTensor managed{};
  Owned owned;
  /// During the import, the deleter sets this flag, so that a failed import does not free twice.
  bool* deleted = nullptr;

  static void destroy(dlpack::ManagedTensor* managed) noexcept {
    const std::unique_ptr<Exported> self(static_cast<Exported*>(managed->context));
    if (self->deleted) *self->deleted = true;
  }
};

/// torch copies the shape and strides while it imports them.
template <class Owned>
py::object import_tensor(const dlpack::Tensor& tensor, Owned owned) {
  bool deleted = false;
  auto* exported = new Exported<Owned>{.owned = std::move(owned), .deleted = &deleted};
  exported->managed = {{1, 0}, exported, Exported<Owned>::destroy, 0, tensor};
  void* imported = nullptr;
  if (api->import_managed(&exported->managed, &imported) != 0) {
    if (!deleted) delete exported;
    throw py::error_already_set();
  }
  exported->deleted = nullptr;
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(imported));
}

py::object allocate_tensor(DeviceHeap& heap, const std::vector<std::int64_t>& shape,
                           py::handle torch_dtype, const GroupOwner* world) {
  const Dtype* dtype = find_dtype(torch_dtype);
  const std::optional<std::size_t> nbytes = dtype ? bytes_in(shape, dtype->itemsize) : std::nullopt;
  if (!nbytes) throw Error(ErrorKind::invalid_argument, "size or dtype is not valid");
  Lease lease =
      heap.allocate_for_python(make_request(heap, *nbytes, dtype->name.c_str(), shape), world);
  std::byte* data = lease.data();
  return make_tensor(std::move(lease), data, shape, *dtype);
}

}  // namespace

const Dtype* find_dtype(py::handle torch_dtype) noexcept {
  for (const Dtype& dtype : dtypes()) {
    if (dtype.torch_dtype.is(torch_dtype)) return &dtype;
  }
  return nullptr;
}

const Dtype* find_dtype(dlpack::DataType type) noexcept {
  for (const Dtype& dtype : dtypes()) {
    if (dtype.exact && dtype.dlpack == type) return &dtype;
  }
  return nullptr;
}

const Dtype* find_dtype(std::string_view name) noexcept {
  const auto found = std::ranges::find(dtypes(), name, &Dtype::name);
  return found == dtypes().end() ? nullptr : &*found;
}

const dlpack::ExchangeApi& torch_api() { return *api; }

bool is_tensor(py::handle object) noexcept {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) != 0;
}

bool is_exactly_tensor(py::handle object) noexcept {
  return py::type::handle_of(object).is(tensor_type);
}

void check_storage(py::handle tensor, const dlpack::Tensor& described, const char* name) {
  static PyObject* const storage_offset = PyUnicode_InternFromString("storage_offset");
  static PyObject* const untyped_storage = PyUnicode_InternFromString("untyped_storage");
  const auto call = [tensor](PyObject* method) {
    return steal(PyObject_CallMethodNoArgs(tensor.ptr(), method));
  };
  const std::span shape(described.shape, static_cast<std::size_t>(described.ndim));
  if (std::ranges::count(shape, 0) != 0) return;

  __extension__ using Wide = unsigned __int128;  // torch keeps a count of elements within 63 bits.
  Wide last = PyLong_AsSize_t(call(storage_offset).ptr());
  Wide compact = 1;
  for (std::size_t axis = shape.size(); axis-- != 0;) {
    const auto size = static_cast<Wide>(shape[axis]);
    last += (size - 1) * (described.strides ? static_cast<Wide>(described.strides[axis]) : compact);
    compact *= size;
  }
  const std::size_t itemsize = (std::size_t{described.dtype.bits} * described.dtype.lanes) / 8;
  const std::size_t available = py::len(call(untyped_storage));
  if (last < available / itemsize) return;
  throw Error(ErrorKind::invalid_argument, name,
              " must be a dense tensor with memory of its own, but its storage has only ",
              available, " bytes, which is too few for its shape; was it resized?");
}

std::optional<std::size_t> bytes_in(std::span<const std::int64_t> shape,
                                    std::size_t itemsize) noexcept {
  if (shape.size() > kMaxDimensions) return std::nullopt;
  // The strides must not overflow either, and they treat a size of 0 as 1.
  std::size_t extent = itemsize;
  bool empty = false;
  for (const std::int64_t size : shape) {
    empty = empty || size == 0;
    if (size < 0 || (size != 0 && __builtin_mul_overflow(extent, size, &extent)))
      return std::nullopt;
  }
  if (extent > AllocationRequest::kMaxBytes) return std::nullopt;
  return empty ? 0 : extent;
}

py::object make_tensor(Lease lease, std::byte* data, std::span<const std::int64_t> shape,
                       const Dtype& dtype) {
  std::array<std::int64_t, kMaxDimensions> strides;  // NOLINT(*-member-init)
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- != 0;) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  const dlpack::Tensor tensor{data,
                              DeviceHeap::of(lease).dlpack_device,
                              static_cast<std::int32_t>(shape.size()),
                              dtype.dlpack,
                              shape.data(),
                              strides.data(),
                              0};
  return import_tensor(tensor, std::move(lease));
}

ResultTensor::ResultTensor(const Dtype& dtype, std::optional<std::int64_t> count, py::handle like) {
  if (like) {
    tensor = like.attr("new_empty")(count ? py::make_tuple(*count) : py::tuple(),
                                    py::arg("dtype") = dtype.torch_dtype);
    data = reinterpret_cast<std::byte*>(tensor.attr("data_ptr")().cast<std::uintptr_t>());
    return;
  }
  // This takes a third of the time of torch.empty.
  std::vector<std::int64_t> memory(static_cast<std::size_t>(count.value_or(1)));
  data = reinterpret_cast<std::byte*>(memory.data());
  const std::int64_t size = count.value_or(0);
  const std::int64_t stride = 1;
  tensor = import_tensor(
      {data, {dlpack::Device::kCpu, 0}, count ? 1 : 0, dtype.dlpack, &size, &stride, 0},
      std::move(memory));
}

void bind_tensors(py::module_& module) {
  module.attr("MAX_BYTES") = AllocationRequest::kMaxBytes;
  module.attr("MAX_DIMENSIONS") = kMaxDimensions;
  module.def("load_torch_api", load_torch_api);
  module.def("register_dtype", [](py::object torch_dtype, std::string name, std::size_t itemsize,
                                  std::uint8_t code, std::uint16_t lanes, bool exact) {
    const auto bits = static_cast<std::uint8_t>(8 * itemsize / lanes);
    const auto kind = exact ? element_kind(code) : engine::ElementType::Kind::opaque;
    dtypes().push_back(
        {{std::move(name), itemsize, kind}, torch_dtype.release(), {code, bits, lanes}, exact});
  });
  module.def("allocate", allocate_tensor);
}

}  // namespace symmem::bindings

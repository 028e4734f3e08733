#include "bindings/python/site.hpp"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "bindings/python/errors.hpp"

#include <frameobject.h>

namespace symmem::bindings {
namespace {

/// Every allocation looks up its site, so the result is cached for each bytecode instruction, and a
/// hit does no string work. The cache has a fixed size. It holds only code objects, which refer to
/// no tensor.
struct CachedSite {
  PyObject* code = nullptr;  // Owned, so that its address cannot be reused.
  int instruction = 0;
  const char* site = nullptr;   // Null for library code.
  bool was_in_handler = false;  // Only such code pays for `enclosing_handler` at each hit.
};
std::array<CachedSite, 1024> site_cache;

struct LibraryPaths {
  std::vector<std::string> libraries;
  std::vector<std::string> exceptions;

  [[nodiscard]] bool include(std::string_view file) const {
    const auto is_prefix = [file](const std::string& path) { return file.starts_with(path); };
    return std::ranges::any_of(libraries, is_prefix) && std::ranges::none_of(exceptions, is_prefix);
  }
};

// The paths are never destroyed, since tensors can outlive static destructors.
LibraryPaths& library_paths() {
  static auto* const paths = new LibraryPaths;
  return *paths;
}

constexpr std::size_t kFramesInAStack = 32;

thread_local const char* given_site = nullptr;

/// torch.fx and Inductor write the code that they run. The user's line is the call into it.
bool is_generated(py::handle frame, std::string_view file) {
  const py::object name = py::dict(frame.attr("f_globals")).attr("get")("__name__");
  return file.starts_with("<eval_with_key>") ||
         (py::isinstance<py::str>(name) && to_string(name).starts_with("torch._inductor."));
}

int instruction_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti;  // Python 3.10 has no function for it.
#endif
}

PyFrameObject* as_frame(py::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

py::object code_of(py::handle frame) {
  return py::reinterpret_steal<py::object>(
      reinterpret_cast<PyObject*>(PyFrame_GetCode(as_frame(frame))));
}

py::object caller_of(py::handle frame) {
  return py::reinterpret_steal<py::object>(
      reinterpret_cast<PyObject*>(PyFrame_GetBack(as_frame(frame))));
}

bool is_the_users(py::handle frame) {
  const std::string file = to_string(code_of(frame).attr("co_filename"));
  return !library_paths().include(file) && !is_generated(frame, file);
}

/// The frame of the user's own mode or tensor subclass that is handling an operator, if `frame` is
/// that or a function that it has called. Every operator passes there, so its lines say nothing.
py::object enclosing_handler(py::object frame) {
  for (; frame && is_the_users(frame); frame = caller_of(frame)) {
    const std::string name = to_string(code_of(frame).attr("co_name"));
    if (name == "__torch_function__" || name == "__torch_dispatch__") return frame;
  }
  return {};
}

CachedSite site_of(const py::object& frame) {
  py::object code = code_of(frame);
  const int instruction = instruction_of(as_frame(frame));
  const std::uintptr_t hash = (reinterpret_cast<std::uintptr_t>(code.ptr()) >> 4U) +
                              static_cast<std::uintptr_t>(instruction);
  CachedSite& cached = site_cache[hash % site_cache.size()];
  if (cached.code == code.ptr() && cached.instruction == instruction) return cached;

  const char* site = is_the_users(frame) ? intern(cat(to_string(code.attr("co_filename")), ":",
                                                      PyFrame_GetLineNumber(as_frame(frame))))
                                         : nullptr;
  const bool in_handler = site && enclosing_handler(frame);
  const CachedSite found{code.release().ptr(), instruction, site, in_handler};
  Py_XDECREF(std::exchange(cached, found).code);
  return found;
}

/// Passes the user's sites to `visit`, innermost first, for as long as it returns true.
template <class Visit>
void visit_sites(const Visit& visit) {
  if (given_site && !visit(given_site)) return;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame; frame = caller_of(frame)) {
    const CachedSite found = site_of(frame);
    if (py::object handler = found.was_in_handler ? enclosing_handler(frame) : py::object()) {
      frame = std::move(handler);
    } else if (found.site && !visit(found.site)) {
      return;
    }
  }
}

}  // namespace

const char* find_site() {
  const char* found = nullptr;
  visit_sites([&](const char* site) {
    found = site;
    return false;
  });
  return found;
}

std::string find_stack() {
  std::string stack;
  std::size_t frames = 0;
  visit_sites([&](const char* site) {
    stack.append(site).push_back('\n');
    return ++frames < kFramesInAStack;
  });
  return stack;
}

void give_site(const char* site) noexcept { given_site = site; }

const char* intern(std::string text) {
  static auto* const texts = new std::unordered_set<std::string>;
  return texts->insert(std::move(text)).first->c_str();
}

void set_library_paths(std::vector<std::string> libraries, std::vector<std::string> exceptions) {
  library_paths() = {std::move(libraries), std::move(exceptions)};
}

}  // namespace symmem::bindings

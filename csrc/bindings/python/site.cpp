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
  const char* site = nullptr;  // Null for library code.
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

const char* site_of(PyFrameObject* frame) {
  auto code =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const int instruction = instruction_of(frame);
  const std::uintptr_t hash = (reinterpret_cast<std::uintptr_t>(code.ptr()) >> 4U) +
                              static_cast<std::uintptr_t>(instruction);
  CachedSite& cached = site_cache[hash % site_cache.size()];
  if (cached.code == code.ptr() && cached.instruction == instruction) return cached.site;

  const std::string file = to_string(code.attr("co_filename"));
  const char* site =
      library_paths().include(file) || is_generated(reinterpret_cast<PyObject*>(frame), file)
          ? nullptr
          : intern(cat(file, ":", PyFrame_GetLineNumber(frame)));
  Py_XDECREF(std::exchange(cached, {code.release().ptr(), instruction, site}).code);
  return site;
}

/// Passes the user's sites to `visit`, innermost first, for as long as it returns true.
template <class Visit>
void visit_sites(const Visit& visit) {
  if (given_site && !visit(given_site)) return;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* current = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (const char* site = site_of(current); site && !visit(site)) return;
    frame =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(current)));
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

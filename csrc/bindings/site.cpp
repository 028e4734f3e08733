#include "bindings/site.hpp"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "bindings/errors.hpp"

#include <frameobject.h>

namespace symmem::bindings {
namespace {

/// Sites are always on, so an instruction's verdict is remembered: a hit costs no string work. The
/// table has a fixed size, and holds only code objects, which refer to no tensor.
struct Remembered {
  PyObject* code = nullptr;  // Owned, so that its address cannot be reused.
  int instruction = 0;
  const char* site = nullptr;  // Null for library code.
};
std::array<Remembered, 1024> remembered;

// Never destroyed: tensors can outlive static destructors.
std::vector<std::string>& library_folders() {
  static auto* const folders = new std::vector<std::string>;
  return *folders;
}

constexpr std::size_t kFramesInAStack = 32;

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
  return frame->f_lasti;
#endif
}

const char* site_of(PyFrameObject* frame) {
  auto code =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const int instruction = instruction_of(frame);
  const std::uintptr_t hash = (reinterpret_cast<std::uintptr_t>(code.ptr()) >> 4U) +
                              static_cast<std::uintptr_t>(instruction);
  Remembered& entry = remembered[hash % remembered.size()];
  if (entry.code == code.ptr() && entry.instruction == instruction) return entry.site;

  const std::string file = to_string(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
  const bool library = std::ranges::any_of(
      library_folders(), [&](const std::string& folder) { return file.starts_with(folder); });
  const char* site = library || is_generated(reinterpret_cast<PyObject*>(frame), file)
                         ? nullptr
                         : intern(cat(file, ":", PyFrame_GetLineNumber(frame)));
  Py_XDECREF(std::exchange(entry, {code.release().ptr(), instruction, site}).code);
  return site;
}

/// Passes the user's sites to `visit`, innermost first, for as long as it returns true.
template <class Visit>
void visit_sites(const Visit& visit) {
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

const char* intern(std::string text) {
  static auto* const texts = new std::unordered_set<std::string>;
  return texts->insert(std::move(text)).first->c_str();
}

void set_library_folders(std::vector<std::string> folders) {
  library_folders() = std::move(folders);
}

}  // namespace symmem::bindings

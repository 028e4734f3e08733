// Finds the line of the user's code that made a call.
#pragma once

#include <string>
#include <vector>

namespace symmem::bindings {

/// "file:line" of the innermost frame that is the user's, or null if there is none. Frames in
/// their own `__torch_function__` or `__torch_dispatch__` do not count. The text lives as long as
/// the process. Needs the GIL.
const char* find_site();

inline const char* site_or_unknown() {
  const char* site = find_site();
  return site ? site : "<unknown>";
}

/// The sites of the user's innermost frames, one a line, innermost first. Needs the GIL.
std::string find_stack();

/// Until it is called again with null, `site` counts as this thread's innermost frame. It is for
/// compiled code, which has no frame for the user's line.
void give_site(const char* site) noexcept;

/// An equal text that lives as long as the process. Needs the GIL.
const char* intern(std::string text);

/// A frame is not the user's if its file's path begins with one of `libraries`, unless it also
/// begins with one of `exceptions`.
void set_library_paths(std::vector<std::string> libraries, std::vector<std::string> exceptions);

}  // namespace symmem::bindings

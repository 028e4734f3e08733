// Finds the line of the user's code that made a call.
#pragma once

#include <string>
#include <vector>

namespace symmem::bindings {

/// "file:line" of the innermost frame outside the library folders, or null if there is none. The
/// text lives as long as the process. Needs the GIL.
const char* find_site();

/// The same for each of the innermost such frames, one a line, innermost first. Needs the GIL.
std::string find_stack();

/// An equal text that lives as long as the process. Needs the GIL.
const char* intern(std::string text);

/// Frames of files whose paths begin with one of these are not the user's.
void set_library_folders(std::vector<std::string> folders);

}  // namespace symmem::bindings

// Modules that Triton has linked with NVSHMEM's device library. Their machine code cannot run here.
// symmem's two kernels are a few lines each, and are restated below; a user's kernel does nothing.
#include <elf.h>

#include <cstring>
#include <list>
#include <mutex>

#include "double.hpp"

namespace {

std::mutex mutex;
auto& modules = *new std::list<LinkedModule>;

template <class T>
T parameter(void** arguments, int index) {
  T value;
  return std::memcpy(&value, arguments[index], sizeof value), value;
}

Work bind_atomic(unsigned blocks, unsigned, void** arguments) {
  require(blocks == 1, "each block would make the atomic");
  const auto word = parameter<void*>(arguments, 0), result = parameter<void*>(arguments, 1);
  const auto size = parameter<std::size_t>(arguments, 2),
             kind = parameter<std::size_t>(arguments, 3);
  const auto value = parameter<std::uint64_t>(arguments, 4);
  const auto expected = parameter<std::uint64_t>(arguments, 5);
  const auto pe = parameter<int>(arguments, 6);
  return [=] {
    const std::uint64_t old = device_atomic(kind == 2   ? 'a'
                                            : kind == 3 ? 's'
                                                        : 'c',
                                            word, size, value, expected, pe);
    std::memcpy(result, &old, size == 8 ? 8 : 4);
  };
}

Work bind_transfer(unsigned blocks, unsigned, void** arguments) {
  const auto segments = parameter<const std::uintptr_t*>(arguments, 0);
  const bool puts = parameter<std::uint64_t>(arguments, 1) != 0;
  return [=] {
    require_live(segments, 32 * blocks);
    for (const std::uintptr_t* at = segments + 4 * blocks; at != segments;) {
      at -= 4;
      if (at[2] == 0) continue;
      (puts ? device_put : device_get)(reinterpret_cast<char*>(at[0]),
                                       reinterpret_cast<const char*>(at[1]), at[2], int(at[3]));
    }
  };
}

constexpr Kernel kAtomic{"symmem_atomic", bind_atomic}, kTransfer{"symmem_transfer", bind_transfer};
constexpr Kernel kUsers{"", [](unsigned, unsigned, void**) -> Work { return [] {}; }};

}  // namespace

LinkedModule* load_linked(const char* image) {
  if (std::strncmp(image, ELFMAG, SELFMAG) != 0) return nullptr;
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  const std::scoped_lock lock(mutex);
  return &modules.emplace_back(LinkedModule{{image, header.e_shoff}});
}

LinkedModule* as_linked(const void* module) {
  const std::scoped_lock lock(mutex);
  for (LinkedModule& each : modules) {
    if (&each == module) return &each;
  }
  return nullptr;
}

const LinkedModule::Function* as_linked_function(const void* function) {
  const std::scoped_lock lock(mutex);
  for (const LinkedModule& each : modules) {
    if (&each.function == function) return &each.function;
  }
  return nullptr;
}

const LinkedModule::Function* find_linked(LinkedModule& module, const char* name) {
  if (!module.has_symbol(name)) return nullptr;
  const std::string wanted = name;
  module.function = {&module, wanted == kAtomic.name     ? &kAtomic
                              : wanted == kTransfer.name ? &kTransfer
                                                         : &kUsers};
  return &module.function;
}

void forget_nvshmem_in_modules() {
  const std::scoped_lock lock(mutex);
  for (LinkedModule& each : modules) each.has_state = false;
}

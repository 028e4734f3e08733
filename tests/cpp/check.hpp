// Just enough of a test framework, so that the C++ tests need nothing installed.
#pragma once

#include <optional>
#include <vector>

#include "core/error.hpp"

namespace symmem::test {

struct Case {
  const char* name;
  void (*run)();
};

std::vector<Case>& cases();

[[noreturn]] inline void fail(const char* file, int line, const char* claim) {
  throw std::logic_error(cat(file, ":", line, ": ", claim));
}

template <class Action>
std::optional<ErrorKind> kind_thrown_by(const Action& action) {
  try {
    action();
    return std::nullopt;
  } catch (const Error& error) {
    return error.kind();
  }
}

}  // namespace symmem::test

#define TEST(name)                                                                       \
  void name();                                                                           \
  const bool name##_registered = (symmem::test::cases().push_back({#name, name}), true); \
  void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : symmem::test::fail(__FILE__, __LINE__, #__VA_ARGS__))

#define CHECK_THROWS(kind, ...) \
  CHECK(symmem::test::kind_thrown_by([&] { __VA_ARGS__; }) == symmem::ErrorKind::kind)

#include <iostream>

#include "check.hpp"

std::vector<symmem::test::Case>& symmem::test::cases() {
  static std::vector<Case> all;
  return all;
}

/// An argument names the only test to run.
int main(int count, char** arguments) {
  if (count > 1) {
    std::erase_if(symmem::test::cases(),
                  [&](const auto& each) { return std::string_view(each.name) != arguments[1]; });
  }
  std::size_t failed = 0;
  for (const auto& [name, run] : symmem::test::cases()) {
    try {
      run();
    } catch (const std::exception& error) {
      std::cout << "FAILED " << name << ": " << error.what() << '\n';
      ++failed;
    }
  }
  std::cout << symmem::test::cases().size() - failed << " passed, " << failed << " failed\n";
  return failed == 0 ? 0 : 1;
}

#include "host/exit.hpp"

#include <cstdlib>
#include <list>

#include "core/process.hpp"

namespace symmem::host {
namespace {

struct ExitAction {
  std::function<void(bool)> call;
  ForkGuard fork_guard{};
};

// The actions, oldest first. The list is made at its first use, and `fork_mutex()` guards it.
constinit std::list<ExitAction>* exit_actions = nullptr;

}  // namespace

void at_exit(std::function<void(bool)> action) {
  const std::scoped_lock lock(fork_mutex());
  if (!exit_actions) {
    exit_actions = new std::list<ExitAction>;
    ::on_exit([](int status, void* /*argument*/) { report_exit(status); }, nullptr);
  }
  exit_actions->push_back({std::move(action)});
}

void report_exit(int status) noexcept {
  std::list<ExitAction> due;
  {
    const std::scoped_lock lock(fork_mutex());
    // Inherited actions come first. They stay, so that none of their destructors runs here.
    while (exit_actions && !exit_actions->empty() && !exit_actions->back().fork_guard.inherited())
      due.splice(due.begin(), *exit_actions, std::prev(exit_actions->end()));
  }
  for (const ExitAction& action : due) action.call(static_cast<unsigned char>(status) == 0);
}

}  // namespace symmem::host

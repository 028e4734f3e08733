#include "nvshmem/probe.hpp"

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <vector>

namespace symmem::nvshmem {
namespace {

struct TeamProbe {
  int (*team_size)(Team) = nullptr;
  bool answered = false;
};

/// Runs in the child, whose signal handlers are its own.
int ask(void* argument) {
  auto& probe = *static_cast<TeamProbe*>(argument);
  struct sigaction quietly{};
  quietly.sa_handler = [](int /*signal*/) { ::_exit(0); };
  ::sigaction(SIGSEGV, &quietly, nullptr);
  sigset_t fault;
  ::sigemptyset(&fault);
  ::sigaddset(&fault, SIGSEGV);
  ::pthread_sigmask(SIG_UNBLOCK, &fault, nullptr);
  probe.answered = probe.team_size(kWorldTeam) > 0 && probe.team_size(kSharedTeam) > 0 &&
                   probe.team_size(kNodeTeam) > 0;
  return 0;
}

}  // namespace

bool has_its_teams(const NvshmemCalls& calls) {
  TeamProbe probe{calls.team_size};
  std::vector<std::byte> stack(std::size_t{256} << 10U);
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);  // No handler may run in the child.
  // This thread sleeps until the child ends, and the program gets no SIGCHLD.
  const pid_t child = ::clone(ask, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &probe);
  if (child > 0) ::waitpid(child, nullptr, static_cast<int>(__WCLONE));
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return child < 0 || probe.answered;
}

}  // namespace symmem::nvshmem

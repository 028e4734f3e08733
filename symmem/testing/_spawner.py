"""A server that has imported torch once, and forks a rank whenever it is asked to.

Each request is a message with four descriptors: the rank's channel to its caller, a *monitor*
socket between the caller and the server, and the caller's stdout and stderr. The server reports the
rank's exit status on the monitor, and kills the rank when the caller closes it or dies. Only the
server signals its children, and never after reaping them, so a reused pid cannot be hit.
"""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from .._runtime.context import Service, context

#: A byte on a rank's monitor has the server send it this signal, to write down its stacks.
STACKS_SIGNAL = signal.SIGRTMIN
#: Further modules that ranks are to find imported. symmem's own tests set this, to save time.
preloaded: tuple[str, ...] = ()


class _ForkClient(Service):
    """The caller's end of the server, which starts with the first rank."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: Each server with its control socket, by the modules that it has preloaded.
        self._servers: dict[tuple[str, ...], tuple[subprocess.Popen[bytes], socket.socket]] = {}

    def request(self, descriptors: list[int]) -> None:
        with self._lock:
            server = self._servers.get(preloaded)
            if server is None or server[0].poll() is not None:
                server = self._servers[preloaded] = _start_server()
            socket.send_fds(server[1], [b"rank"], descriptors)

    def at_exit(self) -> None:
        for process, control in self._servers.values():
            control.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)

    def disown(self) -> None:
        for process, control in self._servers.values():
            control.close()
            process.returncode = 0  # It is the parent's to wait for.


def spawn(channel: socket.socket, monitor: socket.socket) -> None:
    """Starts a rank that holds these two sockets."""
    context.service(_ForkClient).request([channel.fileno(), monitor.fileno(), 1, 2])


def _start_server() -> tuple["subprocess.Popen[bytes]", socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    program = (
        "import sys; sys.path[:] = sys.argv[2:]; "
        # Test modules need pytest, which takes longer to import than a rank takes to start.
        f"{'import pytest; ' if 'pytest' in sys.modules else ''}"
        f"{''.join(f'import {name}; ' for name in preloaded)}"
        "from symmem.testing import _rank, _spawner; _spawner.serve(int(sys.argv[1]), _rank.main)"
    )
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", program, str(theirs.fileno()), *map(str, sys.path)],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            # torchrun sets this too, and thread pools would not survive the fork.
            env={"OMP_NUM_THREADS": "1", **os.environ},
            start_new_session=True,  # Ctrl-C is for the caller, which then closes the monitors.
        )
    return process, ours


def serve(control_fd: int, rank_main: Callable[[socket.socket], None]) -> NoReturn:
    _ForkServer(socket.socket(fileno=control_fd), rank_main).run()


class _ForkServer:
    def __init__(self, control: socket.socket, rank_main: Callable[[socket.socket], None]) -> None:
        self._control = control
        self._rank_main = rank_main
        self._monitors: dict[int, socket.socket] = {}
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._selector.register(self._woken, selectors.EVENT_READ)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)

    def run(self) -> NoReturn:
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is self._control:
                    self._serve_request()
                elif key.fileobj is self._woken:
                    self._woken.recv(4096)
                else:
                    self._serve_monitor(key.data)
            for pid in list(self._monitors):
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    self._reap(pid)

    def _serve_monitor(self, pid: int) -> None:
        with contextlib.suppress(ConnectionError):
            if self._monitors[pid].recv(1):
                os.kill(pid, STACKS_SIGNAL)
                return
        self._selector.unregister(self._monitors[pid])
        _kill(pid)

    def _serve_request(self) -> None:
        message, descriptors, _, _ = socket.recv_fds(self._control, 16, 4)
        if not message:
            for pid in list(self._monitors):
                self._reap(pid)
            os._exit(0)
        channel, monitor, stdout, stderr = descriptors
        if (pid := os.fork()) == 0:
            self._become_rank(channel, monitor, stdout, stderr)
        for descriptor in (channel, stdout, stderr):
            os.close(descriptor)
        self._monitors[pid] = socket.socket(fileno=monitor)
        self._selector.register(self._monitors[pid], selectors.EVENT_READ, pid)

    def _become_rank(self, channel: int, monitor: int, stdout: int, stderr: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for inherited in (self._control, self._woken, self._waker, *self._monitors.values()):
                inherited.close()
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            for descriptor in (monitor, stdout, stderr):
                os.close(descriptor)
            os.set_inheritable(channel, False)
            self._rank_main(socket.socket(fileno=channel))
            os._exit(0)
        finally:
            os._exit(1)

    def _reap(self, pid: int) -> None:
        _kill(pid)  # Whatever the rank started goes with it.
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with self._monitors.pop(pid) as monitor:
            with contextlib.suppress(KeyError):
                self._selector.unregister(monitor)
            with contextlib.suppress(OSError):
                monitor.send(str(status).encode())


def _kill(pid: int) -> None:
    for send in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            send(pid, signal.SIGKILL)

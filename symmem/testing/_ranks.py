"""Runs a function on real ranks."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from .._base import arguments
from .._base.errors import InvalidArgumentError, SymmemError
from .._base.units import parse_seconds, parse_switch
from .._torch import build
from . import _races, _rank, _spawner

T = TypeVar("T")

# After one rank has failed, how long the others get to report how it looked to them.
_GRACE_SECONDS = 5.0
_MOST_RANKS = 256
_LAUNCHER_VARIABLES = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_", "PET_")


class RankError(SymmemError):
    """Ranks under ``run_ranks`` raised, died or ran out of time.

    Attributes:
        failures: each failed rank's traceback, or what became of it.
        results: what each of the other ranks returned.
    """

    __module__ = "symmem.testing"

    def __init__(self, failures: dict[int, str], results: dict[int, Any]) -> None:
        super().__init__(failures, results)
        self.failures = failures
        self.results = results

    def __str__(self) -> str:
        total = len(self.failures) + len(self.results)
        firsts: dict[str, int] = {}
        reports = []
        for rank, text in self.failures.items():
            first = firsts.setdefault(text, rank)
            shown = text if first == rank or "\n" not in text else f"as rank {first}"
            reports.append(f"\n\n--- rank {rank} ---\n{shown}")
        return f"{len(self.failures)} of {total} ranks failed{''.join(reports)}"


class _Process:
    """The caller's end of one rank."""

    def __init__(self, stacks_file: Path) -> None:
        self.stacks_file = stacks_file
        self.building = False
        channel, their_channel = socket.socketpair()
        self.monitor, their_monitor = socket.socketpair()
        self.channel = Connection(channel.detach())
        with their_channel, their_monitor:
            _spawner.spawn(their_channel, their_monitor)

    def outcome(self) -> tuple[bool, Any] | None:
        """Returns whether the rank returned, with its result or failure, once a socket is readable.
        ``None`` means that it is still running, and has only started or ended a build.
        """
        with contextlib.suppress(EOFError, ConnectionError):
            if self.channel.poll():
                message = self.channel.recv_bytes()
                if message in (_rank.BUILDING, _rank.BUILT):
                    self.building = message == _rank.BUILDING
                    return None
                return message.startswith(_rank.RETURNED), pickle.loads(message[1:])
        status = self.end()
        if status is None:
            return False, "could not be started; its standard error says why"
        if status >= 0:
            return False, f"exited with status {status}{self.stacks()}"
        name = signal.Signals(-status).name if -status < signal.SIGRTMIN else f"signal {-status}"
        return False, f"was killed by {name}{self.stacks()}"

    def stacks(self) -> str:
        with contextlib.suppress(OSError):
            return f"\n{self.stacks_file.read_text(errors='replace')}".rstrip()
        return ""

    def end(self) -> int | None:
        """Kills the rank if it is alive, waits until it is gone, and returns its exit status."""
        with self.monitor, self.channel, contextlib.suppress(OSError, ValueError):
            self.monitor.shutdown(socket.SHUT_WR)
            return int(self.monitor.recv(16))
        return None


def run_ranks(
    fn: Callable[..., T],
    world_size: int,
    *args: Any,
    backend: str | None = "gloo",
    strict: bool = False,
    timeout: float = 60,
) -> list[T]:
    """Runs ``fn(rank, *args)`` in ``world_size`` new processes, and returns the results in order.

    The ranks are forked from a server that has imported torch, so only the first call is slow. They
    get the caller's environment and ``sys.path``, and the variables that torchrun would set. None
    of them, nor anything that they started, outlives the call. Inside ``assert_no_races``, each
    runs ``fn`` under that check, with its ``ignore``.

    Args:
        fn: may be a lambda or a local function. It, ``args`` and the results are pickled.
        backend: for ``init_process_group``; with ``None``, ``fn`` is left to call that.
        strict: sets ``SYMMEM_STRICT`` in the ranks.
        timeout: seconds, after which the ranks' stacks are reported and they are killed. The
            time that symmem takes to compile its libraries, on their first use, does not count.

    Raises:
        RankError: with each failed rank's traceback.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if not 1 <= (world_size := arguments.integer(world_size, "world_size")) <= _MOST_RANKS:
        raise InvalidArgumentError(f"world_size is {world_size}; expected 1 to {_MOST_RANKS}")
    if not isinstance(backend, str | None):
        raise TypeError(f"backend must be a string or None, not {type(backend).__name__}")
    seconds = parse_seconds(timeout, "timeout")
    environment = _environment(world_size, strict=parse_switch(strict, "strict"))
    try:
        call = _rank.pickled((fn, args))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"fn and args must be picklable: {error}") from error

    with contextlib.ExitStack() as stack:
        # The store lives here, as it does in torchrun's agent, so it survives any rank.
        listener = socket.create_server(("127.0.0.1", 0), backlog=_MOST_RANKS)
        port = listener.getsockname()[1]
        stores = [
            dist.TCPStore(
                "127.0.0.1",
                port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        ]
        stack.callback(stores.clear)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="symmem-ranks-")))
        processes = []
        for rank in range(world_size):
            processes.append(_Process(folder / str(rank)))
            stack.callback(processes[-1].end)
        for rank, process in enumerate(processes):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "MASTER_PORT": str(port)}
            assignment = _rank.Assignment(
                rank, world_size, backend, seconds, environment | own, os.getcwd(),
                list(sys.path), _races.ignored_sites(), str(process.stacks_file), call,
            )  # fmt: skip
            with contextlib.suppress(ConnectionError):  # Its outcome will say so.
                process.channel.send(assignment)
        results, failures = _outcomes(processes, seconds)
    if failures:
        raise RankError(dict(sorted(failures.items())), dict(sorted(results.items())))
    return [results[rank] for rank in range(world_size)]


def _environment(world_size: int, *, strict: bool) -> dict[str, str]:
    kept = {
        name: text for name, text in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)
    }
    return {
        "OMP_NUM_THREADS": "1",
        **kept,
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        **({"SYMMEM_STRICT": "1"} if strict else {}),
    }


def _outcomes(processes: list[_Process], seconds: float) -> tuple[dict[int, Any], dict[int, str]]:
    results: dict[int, Any] = {}
    failures: dict[int, str] = {}
    running = dict(enumerate(processes))
    deadline = time.monotonic() + seconds
    why = f"did not finish within {seconds:g} s"
    excused = build.LONGEST_SECONDS  # This much compiling does not count as running.
    while running and (left := deadline - time.monotonic()) > 0:
        ends: list[Any] = [end for each in running.values() for end in (each.channel, each.monitor)]
        if excused > 0 and not failures and any(each.building for each in running.values()):
            start = time.monotonic()
            ready = wait(ends, excused)
            waited = time.monotonic() - start
            deadline, excused = deadline + waited, excused - waited
        else:
            ready = wait(ends, min(left, 3600))
        for rank, process in list(running.items()):
            has_news = process.channel in ready or process.monitor in ready
            if has_news and (end := process.outcome()):
                returned, outcome = end
                del running[rank]
                (results if returned else failures)[rank] = outcome
                if not returned and time.monotonic() + _GRACE_SECONDS < deadline:
                    deadline = time.monotonic() + _GRACE_SECONDS
                    why = f"was still running {_GRACE_SECONDS:g} s after rank {rank} failed"
    if running:
        for process in running.values():
            with contextlib.suppress(OSError):
                process.monitor.send(b"?")
        time.sleep(0.3)
        failures |= {rank: f"{why}{process.stacks()}" for rank, process in running.items()}
    return results, failures

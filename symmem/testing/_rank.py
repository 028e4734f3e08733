"""The life of one process under ``run_ranks``."""

import contextlib
import faulthandler
import importlib
import io
import marshal
import os
import pickle
import socket
import sys
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from types import CodeType, ModuleType

import cloudpickle
import torch
import torch.distributed as dist

from .._runtime.context import context
from .._torch.build import BuildTimers
from . import _supervised
from ._spawner import STACKS_SIGNAL
from ._worlds import RaceChecks

#: The first byte of a rank's last message.
RETURNED, RAISED = b"+", b"-"
#: A rank sends these before and after it compiles one of symmem's libraries.
BUILDING, BUILT = b"<", b">"


@dataclass(frozen=True)
class Assignment:
    rank: int
    world_size: int
    backend: str | None
    timeout: float
    environment: dict[str, str]
    directory: str
    path: list[str]
    #: The sites that the race check ignores, or ``None`` if there is to be none.
    ignored_races: list[str] | None
    #: Where the rank writes its threads' stacks if it crashes or is about to be timed out.
    stacks_file: str
    #: The pickled function and arguments, which can be read only once ``path`` is in place.
    call: bytes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, CodeType):
            # cloudpickle would drop the file name, which tracebacks and allocation sites need.
            return marshal.loads, (marshal.dumps(obj),)
        # Some of torch's modules are instances of subclasses, which cloudpickle cannot name. It
        # meets torch.ops in any function that mentions both `torch` and `symmem.ops`.
        special = isinstance(obj, ModuleType) and type(obj) is not ModuleType
        if special and sys.modules.get(name := getattr(obj, "__name__", "")) is obj:
            return importlib.import_module, (name,)
        return super().reducer_override(obj)


def pickled(value: object) -> bytes:
    """Pickles a value, even a lambda or a local function."""
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()


def main(channel: socket.socket) -> None:
    connection = Connection(channel.detach())
    assignment: Assignment = connection.recv()
    pid = os.getpid()
    context.service(BuildTimers).listeners.append(
        lambda building: connection.send_bytes(BUILDING if building else BUILT)
    )
    try:
        outcome = RETURNED + pickled(_run(assignment))
        _supervised.end()
    except BaseException as error:
        outcome = RAISED + pickle.dumps(_describe(error))
        _supervised.abandon()
    if os.getpid() != pid:
        return  # This is a child that the function forked, and that did not exit by itself.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    connection.send_bytes(outcome)
    if outcome.startswith(RETURNED):
        # Stay for the others: Gloo can fail a peer whose last message is still in flight.
        connection.poll(None)


def _run(assignment: Assignment) -> object:
    os.environ.clear()
    os.environ.update(assignment.environment)
    os.chdir(assignment.directory)
    sys.path[:] = assignment.path
    stacks = os.open(assignment.stacks_file, os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC, 0o600)
    faulthandler.enable(stacks)
    faulthandler.register(STACKS_SIGNAL, stacks)
    torch.seed()  # Otherwise every rank would draw the same numbers.
    _supervised.attach()  # The server may be older than the caller's supervisor.

    function, arguments = pickle.loads(assignment.call)
    if assignment.backend is not None:
        dist.init_process_group(
            assignment.backend,
            rank=assignment.rank,
            world_size=assignment.world_size,
            timeout=timedelta(seconds=assignment.timeout),
        )
    sites = assignment.ignored_races
    with contextlib.nullcontext() if sites is None else RaceChecks(sites):
        result = function(assignment.rank, *arguments)
    context.nvshmem.drain_at_exit()  # No exit handler will run here.
    return result


def _describe(error: BaseException) -> str:
    if getattr(error, "pytrace", True) is False:  # From pytest.fail, which wants only its message.
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()

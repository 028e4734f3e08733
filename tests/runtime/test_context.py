"""The context's services and observers, through finalize, fork and exit."""

import contextlib
import gc
import os
import signal
import subprocess
import sys

import pytest
import torch

import symmem
from symmem._runtime.context import Service, context
from symmem._runtime.observers import Observer
from symmem.testing import run_ranks
from tests.support import kernel


class Log(Service, Observer):
    def __init__(self):
        self.events = []

    def finalize(self):
        self.events.append("finalize")

    def disown(self):
        self.events.append("disown")

    def note_use(self, *used):
        self.events.append(len(used))


def test_a_service_outlasts_finalize_and_a_forked_child_starts_without_it():
    def body(rank):
        log = context.service(Log)
        context.add_observer(log)
        symmem.ops.all_reduce(symmem.zeros(1))
        symmem.finalize()
        if (child := os.fork()) == 0:
            fresh = context.service(Log).events == [] and log.events == [1, "finalize", "disown"]
            os._exit(0 if fresh else 1)
        return os.waitpid(child, 0)[1], context.service(Log).events

    assert run_ranks(body, 1, backend=None) == [(0, [1, "finalize"])]


def test_every_service_hears_of_the_exit_though_one_fails():
    program = """if True:
        from symmem._runtime.context import Service, context
        class Failing(Service):
            def at_exit(self): print("first"); raise KeyError("planted")
        class Later(Service):
            def at_exit(self): print("second")
        context.service(Failing), context.service(Later)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["first", "second"]
    assert "planted" in done.stderr


def test_garbage_fails_neither_free_nor_finalize_unless_the_collector_is_paused():
    def interrupted(held):
        """An ExitStack leaves the error, and so this frame, in a cycle."""
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
            stack.callback(signal.raise_signal, signal.SIGINT)

    def body(rank):
        gc.set_threshold(0)  # It stays enabled, but never runs by itself.
        tensor = symmem.empty(4)
        interrupted(torch.from_dlpack(tensor))
        symmem.free(tensor)
        interrupted(symmem.empty(4))
        gc.disable()
        with pytest.raises(symmem.InUseError):
            symmem.finalize()
        gc.enable()
        symmem.finalize()
        assert kernel.mappings() == 0

    run_ranks(body, 1, backend=None)

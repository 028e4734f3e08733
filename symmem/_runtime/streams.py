"""Tells the race check of streams and events, for code that emulates CUDA's on the CPU.

The work itself runs at once, on the calling thread. But the check takes it to come only after the
stream's earlier work, and after what the host had done when it was queued. Nothing else comes after
it until that waits for an event.

A stream is named by the words that a report uses for it, such as ``"stream 3"``. ``None`` is the
host, whose work is complete when it returns.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from .context import context


class _ThreadState(threading.local):
    #: The stream to which the thread's accesses, kernels and collectives belong. It may be set.
    stream: str | None = None


thread = _ThreadState()
#: The check asks this at each access. It says why the thread's stream may not be a GPU's, if so.
why_unjudged: Callable[[], str] = str


@contextlib.contextmanager
def on(stream: str | None) -> Iterator[None]:
    outer, thread.stream = thread.stream, stream
    try:
        yield
    finally:
        thread.stream = outer


def record(event: int, stream: str | None) -> None:
    """Makes the event stand for the stream's work so far, in place of what it stood for."""
    with on(stream):
        for observer in context.observers:
            observer.record_event(event)


def wait(event: int, stream: str | None) -> None:
    """Puts the stream's later work after the event, if that has been recorded."""
    with on(stream):
        for observer in context.observers:
            observer.wait_event(event)


def wait_for(awaited: str | None, stream: str | None) -> None:
    """Puts the stream's later work after the other's work so far. Event 0 is kept for this."""
    if context.observers and awaited != stream:
        record(0, awaited)
        wait(0, stream)

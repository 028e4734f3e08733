"""Threads that wait for Gloo's messages: one for each, since any may be the next to end."""

import queue
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from ..._runtime.context import Service, context

_LINGER_SECONDS = 1.0

#: How a thread gets its next task. ``None`` ends the thread.
_Inbox: TypeAlias = "queue.SimpleQueue[Callable[[], None] | None]"


class _Threads(Service):
    def __init__(self) -> None:
        self._idle: list[_Inbox] = []
        self._all: dict[_Inbox, threading.Thread] = {}

    def start(self, task: Callable[[], None]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            thread = threading.Thread(
                target=self._serve, args=(inbox,), name="symmem-backend", daemon=True
            )
            thread.start()
            self._all[inbox] = thread
        inbox.put(task)

    def _serve(self, inbox: _Inbox) -> None:
        try:
            task = inbox.get()
            while task:
                task()
                task = None  # It may hold tensors.
                self._idle.append(inbox)
                try:
                    task = inbox.get(timeout=_LINGER_SECONDS)
                except queue.Empty:
                    try:
                        self._idle.remove(inbox)
                    except ValueError:  # `start` has just claimed this thread.
                        task = inbox.get()
        finally:
            self._all.pop(inbox, None)

    def stop(self) -> None:
        running = self._all.copy()
        for inbox in running:
            inbox.put(None)
        deadline = time.monotonic() + _LINGER_SECONDS
        for thread in running.values():
            thread.join(max(deadline - time.monotonic(), 0))
        self._idle.clear()
        self._all.clear()


def start(task: Callable[[], None]) -> None:
    context.service(_Threads).start(task)


def stop() -> None:
    """At exit, where a daemon thread that is still inside torch would abort the process."""
    context.service(_Threads).stop()

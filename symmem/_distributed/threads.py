"""Background threads: as many as there are tasks, since a task may wait for another."""

import os
import queue
import threading
from collections.abc import Callable

_LINGER_SECONDS = 1.0

# The inbox of each thread that is waiting for a task, and of every thread. ``None`` ends one.
_idle: list["queue.SimpleQueue[Callable[[], None] | None]"] = []
_threads: dict["queue.SimpleQueue[Callable[[], None] | None]", threading.Thread] = {}


def start(task: Callable[[], None]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=(inbox,), name="symmem-backend", daemon=True)
        thread.start()
        _threads[inbox] = thread
    inbox.put(task)


def _serve(inbox: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    try:
        task = inbox.get()
        while task:
            task()
            task = None  # It may hold tensors.
            _idle.append(inbox)
            try:
                task = inbox.get(timeout=_LINGER_SECONDS)
            except queue.Empty:
                try:
                    _idle.remove(inbox)
                except ValueError:  # Claimed just now.
                    task = inbox.get()
    finally:
        _threads.pop(inbox, None)


def stop() -> None:
    """At exit, where a daemon thread that is still inside torch would abort the process."""
    running = _threads.copy()
    for inbox in running:
        inbox.put(None)
    for thread in running.values():
        thread.join(_LINGER_SECONDS)
    _forget()


def _forget() -> None:
    _idle.clear()
    _threads.clear()


os.register_at_fork(after_in_child=_forget)

"""Makes sure that a Python handler of SIGTERM runs.

Python runs a handler only in the main thread, between its instructions. A signal that comes just
before that thread blocks, or goes to another thread, does not wake it. A pool sends each worker one
SIGTERM just as the worker returns to its queue, and then waits for it without a deadline.
"""

import os
import signal
import threading
import time

from .._runtime.context import Service

_REPEAT_SECONDS = 0.2


class SigtermRepeater(Service):
    """Sends a SIGTERM to the main thread again and again, while its handler stays the same."""

    def __init__(self) -> None:
        self._is_started = False

    def start(self) -> None:
        """Call this on the main thread, with the handler set."""
        if self._is_started:
            return
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        if (earlier := signal.set_wakeup_fd(writer)) != -1:
            signal.set_wakeup_fd(earlier)  # It is an event loop's, which wakes the main thread.
            os.close(reader)
            os.close(writer)
            return
        self._is_started = True
        arguments = reader, signal.getsignal(signal.SIGTERM), threading.get_ident()
        threading.Thread(target=_repeat, name="symmem-sigterm", args=arguments, daemon=True).start()

    def disown(self) -> None:
        if self._is_started:
            signal.set_wakeup_fd(-1)  # Otherwise the child's signals would end the parent.


def _repeat(reader: int, handler: object, main_thread: int) -> None:
    while numbers := os.read(reader, 64):
        if signal.SIGTERM in numbers:
            time.sleep(_REPEAT_SECONDS)
            if signal.getsignal(signal.SIGTERM) is handler:
                signal.pthread_kill(main_thread, signal.SIGTERM)  # This is heard here again.

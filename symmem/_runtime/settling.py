"""Waits for torch's worker threads, which drop a tensor just after its collective has returned.

A call that fails if memory is still held first gives those threads time to let go.
"""

import time
from collections.abc import Callable

SECONDS = 1.0


def settle(done: Callable[[], bool]) -> bool:
    """Waits up to ``SECONDS`` for ``done()`` to be true, and says whether it was."""
    deadline = time.monotonic() + SECONDS
    pause = 1e-4
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return True

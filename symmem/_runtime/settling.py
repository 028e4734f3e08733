"""Waits for torch's worker threads, which drop a tensor just after its collective has returned.

A call that fails if memory is still held first gives those threads time to let go.
"""

import gc
import time
from collections.abc import Callable

SECONDS = 1.0
_SECONDS_BEFORE_COLLECTING = 0.05


def settle(done: Callable[[], bool], *, waited: float = 0.0) -> bool:
    """Waits up to ``SECONDS``, less those ``waited``, for ``done()``. Says whether it held."""
    deadline = time.monotonic() + SECONDS - waited
    pause = 1e-4
    while True:
        asked = time.monotonic()
        if done():
            return True
        if (now := time.monotonic()) > deadline:
            return False
        # A slow question is asked less often, so that the threads can have the interpreter.
        time.sleep(min(max(pause, 10 * (now - asked)), deadline - now))
        pause = min(2 * pause, 0.05)


def settle_or_collect(done: Callable[[], bool]) -> bool:
    """As ``settle``, for a call that garbage must not fail, such as the frames of a caught error.

    A paused collector stays so, since a leak check may be looking for the cycles.
    """
    if settle(done, waited=SECONDS - _SECONDS_BEFORE_COLLECTING):
        return True
    if gc.isenabled():
        gc.collect()
    return settle(done, waited=_SECONDS_BEFORE_COLLECTING)

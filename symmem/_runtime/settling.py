"""torch's worker threads let go of a tensor a moment after its collective has returned.

So a call that fails if memory is still held first gives them time to.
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

"""Makes a worker of multiprocessing fail if its GPU has stopped.

Such a worker may end by ``os._exit``, which skips the exit handler of csrc/nvshmem/faults.cpp.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable

from ..._base import compat
from ..._base.errors import SymmemError, is_ending_in_an_error


def check_at_end(drain: Callable[[], None]) -> None:
    def check() -> None:
        if is_ending_in_an_error():
            return  # The worker is about to print its traceback, and to fail by itself.
        try:
            drain()
        except SymmemError:
            try:
                sys.stdout.flush()
            finally:
                os._exit(1)

    if multiprocessing.parent_process() is not None:
        compat.WorkerFinalizer(None, check, exitpriority=-1)

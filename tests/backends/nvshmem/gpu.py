from collections.abc import Callable
from dataclasses import dataclass

from tests.backends.contract import Backend


@dataclass(frozen=True, kw_only=True)
class Gpu(Backend):
    """What the CUDA suites need besides, of a real GPU or of the double. All are used in ranks."""

    #: A context manager that makes a new stream current.
    new_stream: Callable
    #: ``delay(seconds)`` keeps the current stream busy.
    delay: Callable
    #: A context manager, in which the current stream starts no further work.
    stalled: Callable
    #: ``fill(tensor, byte)`` is queued on the current stream.
    fill: Callable
    #: ``capture(work)`` records a graph, and returns a function that replays it.
    capture: Callable
    #: ``new_group(backend)`` has all ranks, and takes the ``plain_device``'s tensors as CUDA's.
    new_group: Callable

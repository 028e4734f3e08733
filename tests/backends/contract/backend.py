from collections.abc import Callable
from dataclasses import dataclass

from symmem.testing import run_ranks


def nothing():
    pass


@dataclass(frozen=True)
class Backend:
    """How the suite drives one back end. It is pickled into the ranks."""

    device: str
    #: Whether allocation is collective, so that released memory waits for an agreement.
    collective: bool
    #: In a rank: the bytes that the memory's source has handed out, by its own account.
    held_bytes: Callable[[], int]
    #: Called as ``launch(fn, world_size)``; runs ``fn(rank)`` on that many ranks, ready for use.
    launch: Callable = run_ranks
    #: In a rank: waits for the work that is queued on the device.
    synchronize: Callable[[], None] = nothing
    #: Where tensors that are not symmetric go.
    plain_device: str = "cpu"
    #: The numbers of ranks that it can run; tests that need another are skipped.
    world_sizes: tuple[int, ...] = (1, 2, 3, 4)

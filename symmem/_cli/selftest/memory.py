"""Checks that memory comes and goes, by a count that is not symmem's."""

import torch

from ..._api.handle import rendezvous
from ..._api.lifecycle import collect, finalize, init
from ..._api.pool import MemPool, using
from ..._api.statistics import memory_stats
from ..._api.tensors import full
from ..._base.units import format_bytes
from ...ops import get
from .trial import Trial

_TENSORS = 3
# In all, the rounds allocate several steps of NVSHMEM's heap, so that a leak cannot hide in one.
_ROUNDS = 9


def _in_use(trial: Trial) -> int:
    trial.barrier()
    figure = trial.target.memory_in_use()
    trial.barrier()
    return figure


def _filled(trial: Trial, value: int) -> torch.Tensor:
    target = trial.target
    return full((target.visible_bytes,), value % 256, dtype=torch.uint8, device=target.device)


def _expect_a_neighbours(trial: Trial, tensor: torch.Tensor, value: int) -> None:
    """Reads the end of the next rank's counterpart, which ``_filled`` made from ``value``."""
    handle = rendezvous(tensor)
    handle.barrier()
    seen = torch.zeros(64, dtype=torch.uint8, device=trial.target.plain_device)
    get(seen, handle, trial.right, len(tensor) - len(seen))
    handle.barrier()
    trial.expect_equal(f"rank {trial.right}'s tensor", seen, torch.full([64], value % 256))


def start(trial: Trial) -> None:
    init(trial.target.device, timeout=trial.timeout)
    _expect_a_neighbours(trial, _filled(trial, trial.rank + 1), trial.right + 1)


def freeing(trial: Trial) -> None:
    target = trial.target
    figures = []
    collect()
    before = _in_use(trial)
    for turn in range(_ROUNDS):
        held = {each: _filled(trial, turn + each + trial.rank) for each in range(_TENSORS)}
        for each in held:
            _expect_a_neighbours(trial, held[each], turn + each + trial.right)
        # Each rank drops them in an order of its own, and must find the others unharmed.
        for place in range(_TENSORS):
            del held[(place + turn + trial.rank) % _TENSORS]
            collect()
            for each in held:
                own = torch.tensor([(turn + each + trial.rank) % 256] * 2)
                trial.expect_equal("a tensor that was kept", held[each][[0, -1]], own)
        figures.append(_in_use(trial))

    stats = memory_stats(target.device)
    trial.expect(
        stats.active_allocations == stats.pending_allocations == 0,
        f"all tensors were dropped, but symmem counts {stats.active_allocations} active and "
        f"{stats.pending_allocations} pending",
    )
    grown = figures[-1] - (before if target.heap_shrinks else figures[0])
    trial.expect(
        grown < target.visible_bytes,
        f"all tensors were dropped, but {target.counter} counts {format_bytes(grown)} more in use",
    )


def pool(trial: Trial) -> None:
    cache, addresses = MemPool(trial.target.device), set()
    for turn in range(4):
        with using(cache):
            tensor = _filled(trial, turn + trial.rank)
        addresses.add(tensor.data_ptr())
        handle = rendezvous(tensor)
        dirty = bool(handle.get_signal_pad(trial.rank, dtype=torch.int32).any())
        trial.expect(not dirty, "a reused block's signal pad was not zeroed")
        trial.barrier()
        _expect_a_neighbours(trial, tensor, turn + trial.right)
        handle.put_signal(trial.right, channel=1)  # Nobody takes it, so it stays in the pad.
        trial.barrier()
        del tensor
        trial.expect(not handle.is_valid, "a handle outlived its tensor")
        collect()
        trial.expect(memory_stats(cache.device).cached_bytes, "the pool kept nothing")
    trial.expect(len(addresses) == 1, f"the pool used {len(addresses)} blocks for one tensor")
    cache.empty_cache()
    collect()
    trial.expect(not memory_stats(cache.device).cached_bytes, "empty_cache() left blocks cached")


def end(trial: Trial) -> None:
    """This also shows that the outside count sees symmem's memory at all."""
    tensor = _filled(trial, 1)
    before = _in_use(trial)
    del tensor
    finalize()
    returned = before - _in_use(trial)
    trial.expect(
        returned >= trial.target.visible_bytes,
        f"finalize() should have returned at least {format_bytes(trial.target.visible_bytes)}, but "
        f"{trial.target.counter} counts {format_bytes(returned)}",
    )

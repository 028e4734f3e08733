"""Runs programs that are written for GPUs on the CPU. docs/emulate.md is its manual."""

_activated: list[tuple[int, bool]] = []


def activate(gpus: int, multicast: bool) -> None:
    """Makes this process see ``gpus`` GPUs, for good. Call it right after ``import torch``.

    A second call changes nothing, since a forked child inherits the first.
    """
    if _activated:
        return
    _activated.append((gpus, multicast))
    from .._torch.exports import watch_arrays
    from . import (
        autocast,
        backward,
        card,
        compiled,
        driver,
        factories,
        kernels,
        limits,
        memory,
        nccl,
        operators,
        randomness,
        streams,
        symmetric,
        tensors,
    )

    watch_arrays()  # This is first, so that the emulated `numpy` is the one that programs call.
    card.install(gpus)
    for_tensors = tensors, factories, randomness, autocast, memory, operators
    for part in (*for_tensors, streams, backward, nccl, kernels, driver, compiled):
        part.install()
    symmetric.install(multicast)
    limits.install()  # This is last, since it refuses whatever the others have left.

"""Checks copies, signals, atomics and a kernel. NCCL or Gloo says what should have arrived."""

import os

import torch

from ... import ops
from ..._api.handle import Handle, rendezvous
from ..._base.errors import BackendUnavailableError
from .trial import Trial

_COUNT = 5_001


def _shared(trial: Trial, values: torch.Tensor) -> tuple[torch.Tensor, Handle]:
    tensor = trial.symmetric(values)
    handle = rendezvous(tensor)
    trial.barrier()
    return tensor, handle


def _message(trial: Trial) -> tuple[torch.Tensor, torch.Tensor]:
    """What this rank sends to the next, and what it should get from the one before."""
    values = trial.numbers(_COUNT)
    return values.to(trial.target.plain_device), trial.of_all_ranks(values)[trial.left]


def signals(trial: Trial) -> None:
    inbox, handle = _shared(trial, torch.zeros(_COUNT))
    flag, _ = _shared(trial, torch.zeros(1, dtype=torch.int64))

    def by_barrier(sent: torch.Tensor) -> None:
        ops.put(sent, handle, trial.right)
        handle.barrier()

    def by_pad(sent: torch.Tensor) -> None:
        ops.put(sent, handle, trial.right)
        handle.put_signal(trial.right, channel=1)
        handle.wait_signal(trial.left, channel=1)

    def by_flag(sent: torch.Tensor) -> None:
        ops.put(sent, handle, trial.right)
        ops.signal(flag, 5, trial.right)
        ops.wait_until(flag, "==", 5)

    def in_one_call(sent: torch.Tensor) -> None:
        ops.put_with_signal(sent, handle, trial.right, flag, 7)
        ops.wait_until(flag, ">", 6)

    for what, send in [
        ("put and barrier", by_barrier),
        ("put, put_signal and wait_signal", by_pad),
        ("put, signal and wait_until", by_flag),
        ("put_with_signal and wait_until", in_one_call),
    ]:
        sent, expected = _message(trial)
        send(sent)
        trial.expect_equal(f"{what}, against {trial.peer}", inbox, expected)
        trial.barrier()

    fetched = torch.zeros(_COUNT, device=trial.target.plain_device)
    ops.get(fetched, handle, trial.right)
    trial.expect_equal("get of what was put", fetched, sent)
    trial.barrier()


def atomics(trial: Trial) -> None:
    """All ranks contend for the words of rank 0."""
    everyone = torch.arange(trial.ranks + 1)
    for dtype in (torch.int32, torch.int64):
        words, _ = _shared(trial, torch.zeros(3, dtype=dtype))
        own = trial.rank + 1
        olds = [
            ops.atomic_fetch_add(words[0:1], 1, 0),
            ops.atomic_swap(words[1:2], own, 0),
            ops.atomic_compare_swap(words[2:3], 0, own, 0),
        ]
        trial.barrier()
        added, swapped, compared = trial.of_all_ranks(torch.stack(olds)).T
        total, last, winner = trial.of_all_ranks(words)[0].split(1)
        # Each value must have been seen once: as some rank's old value, or as the final one.
        trial.expect_equal("atomic_fetch_add", torch.cat([added, total]).sort().values, everyone)
        trial.expect_equal("atomic_swap", torch.cat([swapped, last]).sort().values, everyone)
        trial.expect(1 <= int(winner) <= trial.ranks, "no rank won atomic_compare_swap")
        trial.expect_equal("atomic_compare_swap", compared, winner * (everyone[1:] != winner))

    flag, _ = _shared(trial, torch.zeros(1, dtype=torch.int64))
    amount = trial.numbers(1).long()
    expected = trial.of_all_ranks(amount).sum()
    for peer in range(trial.ranks):
        ops.signal(flag, int(amount), peer, "add")
    ops.wait_until(flag, ">=", int(expected))
    trial.barrier()
    trial.expect_equal(f"signal with 'add', against {trial.peer}", flag, expected)


def kernel(trial: Trial) -> None:
    # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = str(int(trial.target.device.type == "cpu"))
    try:
        from .kernels import pass_on
    except ModuleNotFoundError as error:
        raise BackendUnavailableError(
            f"it needs {error.name}: pip install 'symmem[triton]'"
        ) from None
    sent, expected = _message(trial)
    (outbox, _), (inbox, _) = (_shared(trial, each) for each in (sent, torch.zeros(_COUNT)))
    pass_on[(1,)](inbox, outbox, _COUNT)
    trial.expect_equal(f"the kernel's put, against {trial.peer}", inbox, expected)
    trial.barrier()

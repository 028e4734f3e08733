"""Random arguments, nearly all bad, to every public call. Both ranks make the same calls."""

import contextlib
import gc
import inspect
import logging
import operator
import random
import warnings

import numpy as np
import torch
import torch.distributed as dist

import symmem
from symmem.testing import LeakError, run_ranks

# These start processes or a compiler when their arguments happen to be good.
LEFT_TO_THEIR_OWN_TESTS = {"run_ranks", "install"}


class Hostile:
    def __index__(self):
        raise TypeError("no")

    def __repr__(self):
        return "Hostile\udc80()"


def values(kept):
    """Sizes are small, or too large for any machine."""
    tensor = symmem.zeros(64)
    stale = symmem.rendezvous(symmem.empty(8))
    kept.append(symmem.zeros(8, 8, dtype=torch.int64))
    return [
        *(
            None,
            True,
            0,
            1,
            2,
            -1,
            7,
            1 << 50,
            1 << 63,
            -(1 << 63),
            1 << 200,
            0.5,
            float("nan"),
            1j,
        ),
        *(
            "",
            "cpu",
            "cuda",
            "cuda:999",
            "cpu:9",
            "meta",
            "sum",
            "all",
            "0",
            "4 GiB",
            "\0",
            "\udc80",
        ),
        *(b"cpu", (), (2, 3), [0, 1 << 60], [-1], [[1]], [None], {}, object(), Hostile(), range(3)),
        *(
            torch.float32,
            torch.bool,
            torch.qint8,
            torch.bits8,
            torch.complex64,
            np.int8(3),
            np.ones(2),
        ),
        *(tensor, tensor, tensor[1:33], tensor[::2], tensor[:0], kept[0], kept[0].t(), [tensor]),
        *(kept[0][0, 1], kept[0][1, 0].view(torch.uint64), torch.tensor([1, 2]), "add"),
        *(torch.ones(32), torch.ones(128), torch.ones(2, device="meta"), torch.ones(2).to_sparse()),
        *(torch.tensor(1), torch.ones(32, requires_grad=True), torch.ones(1).expand(64)),
        *(
            stale,
            symmem.rendezvous(kept[0]),
            symmem.rendezvous(tensor),
            symmem.MemPool(),
            dist.group.WORLD,
            torch.device("cpu"),
        ),
    ]


def public_calls(handles):
    found = [
        getattr(module, name)
        for module in (symmem, symmem.ops, symmem.testing)
        for name in module.__all__
        if name not in LEFT_TO_THEIR_OWN_TESTS
    ]
    calls = [each for each in found if inspect.isroutine(each)] + [symmem.MemPool]
    methods = inspect.getmembers(symmem.Handle, inspect.isfunction)
    names = [name for name, _ in methods if name[0] != "_"]
    # Stray signals would upset a barrier on the same pad, so it has a handle of its own.
    stale, live, quiet = handles
    calls += [getattr(stale, name) for name in names]
    return calls + [getattr(quiet if name == "barrier" else live, name) for name in names]


def rank_main(rank, count, seed):
    warnings.simplefilter("ignore")
    logging.disable()
    symmem._runtime.settling.SECONDS = 0
    generator = random.Random(seed)
    kept = []
    pool = values(kept)
    calls = public_calls([each for each in pool if isinstance(each, symmem.Handle)])
    # Some search the whole process for the holders of memory, which takes a while.
    weights = [1 if call.__name__.startswith(("assert_", "explain")) else 100 for call in calls]
    gc.freeze()
    refused = 0
    for _ in range(count):
        (call,) = generator.choices(calls, weights)
        arguments, keywords = [], {}
        for name, parameter in inspect.signature(call).parameters.items():
            if parameter.default is parameter.empty:
                arguments.append(generator.choice(pool))
            elif generator.random() < 0.4:
                keywords[name] = generator.choice(pool)
        if call.__name__ in ("put_signal", "wait_signal"):
            keywords.setdefault("timeout_ms", 1)  # Nobody will answer.
            with contextlib.suppress(TypeError, RuntimeError):  # A tensor can be a number too.
                if 0 <= operator.index(keywords["timeout_ms"]) < 1 << 63:
                    keywords["timeout_ms"] = 1
        elif call.__name__ in ("barrier", "assert_all_freed"):
            for name in keywords.keys() & {
                "timeout_ms",
                "timeout",
            }:  # A real timeout would poison the group.
                keywords[name] = generator.choice([-1, "soon", Hostile(), [], 1 << 200])
        try:
            result = call(*arguments, **keywords)
            if isinstance(result, contextlib.AbstractContextManager):
                with result:
                    pass
        except (symmem.SymmemError, TypeError, LeakError):
            refused += 1
        except Exception as error:
            raise AssertionError(f"{call.__name__}(*{arguments!a}, **{keywords!a})") from error
        result = None
        symmem.set_signal_pad_size(9216)
    assert symmem.ops.all_reduce(symmem.full((4,), 1)).tolist() == [2] * 4
    return len({call.__name__ for call in calls}), refused


def fuzz(count, seed):
    """Returns how many different calls there are, and how many of the ``count`` were refused."""
    return run_ranks(rank_main, 2, count, seed, timeout=30 + count / 300)[0]

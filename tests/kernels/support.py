import contextlib
import os
from pathlib import Path

import pytest
import torch

import symmem
from symmem.testing import run_ranks
from tests.support.lines import here


def interpret(body, world, **options):
    def main(rank):
        os.environ["TRITON_INTERPRET"] = "1"
        return body(rank)

    return run_ranks(main, world, **options)


def shared(count, dtype=torch.int64):
    """The tensor, and its site."""
    tensor, site = symmem.zeros(count, dtype=dtype), here()
    symmem.rendezvous(tensor).barrier()
    return tensor, site


@contextlib.contextmanager
def raises(kind, *parts):
    try:
        yield
    except kind as error:
        message = str(error.with_traceback(None))  # From Python 3.12, that would leave a cycle.
    else:
        pytest.fail(f"{kind.__name__} was not raised")
    assert all(part in message for part in parts), (parts, message)


def line(mark, file="probes.py"):
    """The site in that file that is marked so."""
    path = Path(__file__).with_name(file)
    numbered = enumerate(path.read_text().splitlines(), 1)
    return f"{path}:{next(n for n, text in numbered if text.endswith(f'# line: {mark}'))}"

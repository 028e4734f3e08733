"""Proves this installation on the machines at hand.

Start it as a job: torchrun --nproc-per-node 8 -m symmem selftest. It checks freeing, pools,
collectives, signals, atomics, a graph and a Triton kernel, and times the collectives beside NCCL or
Gloo. The exit status is 0 only if every check ran and passed on all ranks.
"""

import argparse
from pathlib import Path

from ..._base import cuda
from ..._base.errors import InvalidArgumentError
from ..._base.settings import Settings
from ..._base.units import format_bytes, parse_bytes, parse_seconds
from . import collectives, runner

_TIMEOUT = 60.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=lambda text: text.strip().lower(),
        choices=["cpu", "cuda"],
        help="default: cuda where torch sees a GPU",
    )
    parser.add_argument(
        "--json",
        type=lambda text: Path(text).expanduser(),
        metavar="FILE",
        help="rank 0 writes the results and the versions there, for a bug report",
    )
    parser.add_argument(
        "--max-size", default="16 MiB", help="of the collectives that are timed (default: 16 MiB)"
    )
    parser.add_argument(
        "--timeout", help=f"of each wait for a peer (default: SYMMEM_TIMEOUT, or {_TIMEOUT:g} s)"
    )


def run(arguments: argparse.Namespace) -> int:
    largest = parse_bytes(arguments.max_size, "--max-size")
    if largest < collectives.SMALLEST:
        raise InvalidArgumentError(
            f"--max-size is {arguments.max_size}; expected at least "
            f"{format_bytes(collectives.SMALLEST)}"
        )
    if arguments.timeout is None:
        timeout = Settings().or_environment().timeout or _TIMEOUT
    else:
        timeout = parse_seconds(arguments.timeout, "--timeout")
    kind = arguments.device or ("cpu" if cuda.problem() else "cuda")
    return 0 if runner.prove(kind, largest, timeout, arguments.json) else 1

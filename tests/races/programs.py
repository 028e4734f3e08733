"""Runs the programs in examples/, as they are or with a line taken out, in a world that exists."""

import contextlib
import importlib
import io
import logging
import os
import runpy
import sys
from unittest import mock

import torch.distributed as dist

from symmem.testing import assert_no_races
from tests.support import ROOT

#: These are scripts for torchrun.
SCRIPTS = [
    "ring",
    "producer_consumer",
    "one_shot_all_reduce",
    "moe_kernels",
    "moe_dispatch",
    "train",
]
#: These start their own ranks, which call `measure` with the rank and this.
MEASURED = {
    "log_probs_peak": [64],
    "pipeline_hooks": [True],
    "ulysses_attention": [2, True],
    "unwaited_collective": [True],
}
#: It has no ranks.
ALONE = "publish_weights"
#: It needs emulation, and has a race on purpose. The tutorial's test runs it.
FOR_GPUS = "test_all_reduce"
#: It loses a rank, which a race check cannot outlast.
UNCHECKED = "lose_a_rank"


def run(name, path=None):
    os.environ["TRITON_INTERPRET"] = "1"
    logging.getLogger("symmem.memory").disabled = True
    with contextlib.redirect_stdout(io.StringIO()):
        if name in MEASURED:
            importlib.import_module(f"examples.{name}").measure(dist.get_rank(), *MEASURED[name])
        elif name == ALONE:
            importlib.import_module(f"examples.{name}").train()
        else:
            with (
                mock.patch.multiple(dist, init_process_group=id, destroy_process_group=list),
                mock.patch("sys.argv", [name]),
            ):
                runpy.run_path(path or str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


def backend_of(name):
    return None if name == ALONE else "symmem" if name == "train" else "gloo"


if __name__ == "__main__":  # Under torchrun, for the benchmark.
    if backend := backend_of(sys.argv[1]):
        dist.init_process_group(backend)
    with assert_no_races() if sys.argv[2] == "checked" else contextlib.nullcontext():
        run(sys.argv[1])
    if backend:
        dist.destroy_process_group()

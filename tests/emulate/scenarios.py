"""Runs all the scenarios of a module in one start of emulated ranks."""

import ast
import functools
import importlib
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from symmem._emulate import activate
from symmem.testing import run_ranks


def names_in(module):
    """The module cannot be imported here, where there is no GPU."""
    source = (Path(__file__).parent / "programs" / f"{module}.py").read_text()
    functions = [each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef)]
    return [each.name for each in functions if not each.name.startswith("_")]


def _run_all(rank, module, ranks, multicast):
    activate(4, multicast)
    program = importlib.import_module(f"tests.emulate.programs.{module}")
    if ranks > 1:
        torch.cuda.set_device(rank)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            dist.init_process_group("nccl")
    failures = {}
    for name in names_in(module):
        try:
            getattr(program, name)(*[rank] * (ranks > 1))
        except (Exception, pytest.fail.Exception):
            failures[name] = f"on rank {rank}: {traceback.format_exc(-12)}"
    return failures


@functools.cache
def _failures(module, ranks, multicast):
    try:
        return run_ranks(_run_all, ranks, module, ranks, multicast, backend=None, timeout=240)
    except Exception as error:
        return [dict.fromkeys(names_in(module), str(error))]


def check(module, name, ranks=1, multicast=False):
    if failed := [each[name] for each in _failures(module, ranks, multicast) if name in each]:
        pytest.fail(failed[0], pytrace=False)

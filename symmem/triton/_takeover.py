"""Takes over Triton's interpreter, which torch imports also in programs that interpret nothing."""

import functools
import sys
from typing import NoReturn

import triton

from .._base.errors import BackendUnavailableError
from .._base.imports import TRITON_INTERPRETER
from . import _rules


def take_over() -> None:
    """In a program for GPUs, a failure is raised only by a kernel that is interpreted after all."""
    try:
        from ._interpreter import installing

        installing.install()
    except Exception as error:
        if _rules.INTERPRETED:
            raise
        for each in vars(sys.modules[TRITON_INTERPRETER]).values():
            is_a_kernel = isinstance(each, type) and issubclass(each, triton.KernelInterface)
            if is_a_kernel and each.__module__ == TRITON_INTERPRETER:
                each.run = staticmethod(functools.partial(_refuse, str(error)))


def _refuse(reason: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise BackendUnavailableError(f"this Triton's interpreter cannot be used: {reason}")

"""The last step of importing symmem, in a process under the pytest plugin or ``symmem emulate``."""

import functools
import sys
from typing import Any

from _symmem_launch.files import Tally

from ._base import compat, imports
from ._runtime.context import context
from .testing import _supervised
from .testing._allocations import Allocations

_LAUNCH = f"{__package__}.triton._interpreter.launch"


def obey_supervisors() -> None:
    ordered = _supervised.orders()
    if emulations := {folder: each.emulation for folder, each in ordered.items() if each.emulation}:
        from ._emulate import activate, compiled

        *_, innermost = emulations.values()
        activate(innermost.gpus, innermost.multicast)
        tallies = list(map(Tally, emulations))
        context.service(Allocations).watch_for(tallies)
        compiled.on_first_use += [each.note_uncompiled for each in tallies]
        _supervised.watch_exits()
        imports.after_import(_LAUNCH, lambda: _count_kernels(tallies))
    _supervised.attach()


def _count_kernels(tallies: list[Tally]) -> None:
    module = vars(sys.modules[_LAUNCH])
    usual = module["launch"]

    @functools.wraps(usual)
    def launch(*arguments: Any, **options: Any) -> None:
        __tracebackhide__ = True
        for tally in tallies:
            tally.add_kernel()
        usual(*arguments, **options)

    compat.hide_from_compiler(launch)
    module["launch"] = launch

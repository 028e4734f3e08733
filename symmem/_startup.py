"""The last step of importing symmem, in a process under the pytest plugin or ``symmem emulate``."""

from _symmem_launch.files import Tally

from ._runtime.context import context
from .testing import _supervised
from .testing._allocations import Allocations


def obey_supervisors() -> None:
    ordered = _supervised.orders()
    if emulations := {folder: each.emulation for folder, each in ordered.items() if each.emulation}:
        from ._emulate import activate, compiled, kernels

        *_, innermost = emulations.values()
        activate(innermost.gpus, innermost.multicast)
        tallies = list(map(Tally, emulations))
        context.service(Allocations).watch_for(tallies)
        compiled.on_first_use += [each.note_uncompiled for each in tallies]
        kernels.on_launch += [each.add_kernel for each in tallies]
        _supervised.watch_exits()
    _supervised.attach()

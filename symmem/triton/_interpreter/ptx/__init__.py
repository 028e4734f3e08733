"""Runs ``tl.inline_asm_elementwise``, for the PTX that communication code is written in.

``call`` deals a call's elements to lanes, and ``snippet`` takes those through the statements that
``syntax`` has parsed and that ``arithmetic`` and ``accesses`` have decoded. Since PTX can read the
number of its thread, ``threads`` and ``branches`` let a kernel's scalars differ between threads.
"""

from .. import compat
from . import branches, call, threads, uneven

__all__ = ["branches", "install"]


def install() -> None:
    compat.override_builder(dict.fromkeys(compat.builder_methods(), uneven.passing_on))
    compat.override_builder({"create_inline_asm": call.run})
    # Before Triton 3.9 these are griddepcontrol in inline PTX, which does nothing here either.
    grid_orders = ("create_grid_dependency_wait", "create_grid_dependency_launch_dependents")
    compat.override_builder(dict.fromkeys(grid_orders, lambda usual: None))
    threads.install()

"""NVSHMEM's functions for Triton kernels, with the names and arguments of torch's.

On a GPU they call NVSHMEM. Under ``TRITON_INTERPRET=1`` they run on CPU tensors that have had their
rendezvous in the world, and check every access. As for Triton itself, that variable must be set
before the import. docs/kernels.md describes each function.

``program_barrier`` needs no NVSHMEM. After this import, any interpreted kernel that reaches
symmetric memory has bounds and a deadline.
"""

import typing as _typing

try:
    import triton as _triton  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        f"symmem.triton needs {_error.name}: pip install 'symmem[triton]'", name=_error.name
    ) from _error

from .._base import imports as _imports
from . import _rules, _takeover
from ._barrier import program_barrier
from ._kernel import requires_nvshmem
from ._rules import CMP_EQ, CMP_GE, CMP_GT, CMP_LE, CMP_LT, CMP_NE, SIGNAL_ADD, SIGNAL_SET

if _typing.TYPE_CHECKING or _rules.INTERPRETED:
    from ._interpreter import functions as _functions
else:
    from . import _gpu as _functions


_imports.after_import(_imports.TRITON_INTERPRETER, _takeover.take_over)

alltoall = _functions.alltoall
barrier_all = _functions.barrier_all
broadcast = _functions.broadcast
fence = _functions.fence
get = _functions.get
get_nbi = _functions.get_nbi
my_pe = _functions.my_pe
n_pes = _functions.n_pes
ptr = _functions.ptr
put = _functions.put
putmem_signal_block = _functions.putmem_signal_block
quiet = _functions.quiet
reduce = _functions.reduce
signal_op = _functions.signal_op
signal_wait_until = _functions.signal_wait_until
sync_all = _functions.sync_all
wait_until = _functions.wait_until

__all__ = [
    "CMP_EQ",
    "CMP_GE",
    "CMP_GT",
    "CMP_LE",
    "CMP_LT",
    "CMP_NE",
    "SIGNAL_ADD",
    "SIGNAL_SET",
    "alltoall",
    "barrier_all",
    "broadcast",
    "fence",
    "get",
    "get_nbi",
    "my_pe",
    "n_pes",
    "program_barrier",
    "ptr",
    "put",
    "putmem_signal_block",
    "quiet",
    "reduce",
    "requires_nvshmem",
    "signal_op",
    "signal_wait_until",
    "sync_all",
    "wait_until",
]

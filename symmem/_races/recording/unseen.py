"""Collects the reasons for which a check cannot judge its program, and so must fail."""

import mmap
from typing import Any

from torch import Tensor

from ..._api.shared_memory import process_shares_memory
from ..._api.tensors import storage_address
from ..._base import _C, compat
from ..._leaks.modes import ObservingMode
from ..._runtime.context import context
from .schemas import Strategy, schema_of

_LONGEST_SITE = 1024
_CUDA = "it has not checked CUDA tensors; run the same test on the CPU with strict=True"


def is_on_the_cpu(tensor: Tensor) -> bool:
    """Says where the memory really is, whatever a mode or a subclass would answer."""
    with compat.without_torch_function():
        return tensor.is_cpu


def is_on_a_gpu(tensor: Tensor) -> bool:
    with compat.without_torch_function():
        return tensor.is_cuda and not compat.is_fake(tensor)


class _ChildMode(ObservingMode):
    def __init__(self, site: mmap.mmap) -> None:
        super().__init__()
        self._site = site

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(func, compat.OpOverload) and schema_of(func).strategy is not Strategy.NOTHING:
            tensors = [
                each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)
            ]
            if any(_C.is_in_a_cpu_heap(storage_address(each)) for each in tensors):
                site = (_C.find_site() or "an unknown line").encode(errors="replace")
                self._site[:] = site[-_LONGEST_SITE:].ljust(_LONGEST_SITE, b"\0")
        return func(*args, **kwargs)


class Unseen:
    def __init__(self) -> None:
        #: For each open check, outermost first, its reasons in the order in which they arose.
        self._reasons: list[dict[str, None]] = []
        #: Forked children share this memory, and write there where they touched a tensor.
        self._childs_site = mmap.mmap(-1, _LONGEST_SITE)

    def enter(self) -> None:
        self._reasons.append({})
        self.look_at_heaps()

    def leave(self) -> list[str]:
        self.look_at_heaps()
        self._look_for_loans()
        if (site := self._childs_site[:].rstrip(b"\0")) and process_shares_memory():
            self.note(
                f"a forked child touched symmetric memory at {site.decode(errors='replace')}; "
                "give it a clone"
            )
        self._childs_site[:] = bytes(_LONGEST_SITE)
        return list(self._reasons.pop())

    def watch_this_child(self) -> None:
        """A forked child is no rank, so it can only tell its parent that it has done something."""
        _ChildMode(self._childs_site).push()

    def note(self, reason: str) -> None:
        for innermost in self._reasons[-1:]:
            innermost[reason] = None

    def note_here(self, what: str, advice: str) -> None:
        self.note(f"{what}, at {_C.find_site() or 'an unknown line'}; {advice}")

    def note_cuda(self) -> None:
        self.note(_CUDA)

    def look_at_heaps(self) -> None:
        if (gpu := context.nvshmem.running) and gpu.heap.active_allocations():
            self.note_cuda()

    def _look_for_loans(self) -> None:
        for heap in context.heaps.matching("cpu"):
            for each in heap.snapshot():
                if each.was_lent and each.state != "cached":
                    self.note(
                        f"the tensor allocated at {each.site} was sent to another process, whose "
                        "accesses it cannot see; send a clone"
                    )

"""What the collective kernels share: their group, and the checks of their arguments."""

from typing import NoReturn

import torch
from torch import Tensor

from ...._api.handle import Handle, rendezvous
from ...._api.tensors import is_symm_mem_tensor
from ...._base import _C
from ...._base.errors import InvalidArgumentError
from ...._bootstrap import consensus
from ...._runtime.context import context

#: The widest access of torch's GPU kernels.
_VECTOR_BYTES = 16


class OpCall:
    """One call of an op. A check that fails on this rank makes every rank of the group raise."""

    def __init__(self, name: str, group_name: str) -> None:
        self.name = name
        self.group = context.groups.resolve(group_name)
        self.timeout = context.heaps.timeout()
        self.rank = self.group.rank
        self.size = self.group.size
        self._group_name = group_name

    def refuse(self, problem: str) -> NoReturn:
        error = InvalidArgumentError(f"{self.name}: {problem}")
        consensus.refuse(self.group, self.name, error, self.timeout)

    def run(self, collective: str, *arguments: object) -> None:
        """Runs a collective of ``_C.collectives.TABLE`` in this group."""
        rules = _C.collectives.OperandRules.ANY_CPU_TENSOR
        context.call(_C.collectives.run, collective, self.group, arguments, rules, self.timeout)

    def agree(self) -> None:
        """Takes a round, so that a refusal after the op's last collective reaches all ranks."""
        self.group.gather(self.name, b"", self.timeout)

    def contiguous(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            if not tensor.is_contiguous():
                self.refuse(f"{name} must be contiguous")

    def same_dtype(self, like: Tensor, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype != like.dtype:
                self.refuse(f"{name} must be {like.dtype}, not {tensor.dtype}")

    def shaped(self, shape: tuple[int, ...], **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            if tensor.shape != shape:
                self.refuse(
                    f"size mismatch: {name} must be {list(shape)}, not {list(tensor.shape)}"
                )

    def one_of(self, name: str, value: object, *allowed: object) -> None:
        if value not in allowed:
            self.refuse(f"{name} is {value!r}; only {' or '.join(map(str, allowed))} is supported")

    def index(self, name: str, value: int, count: int) -> None:
        if not 0 <= value < count:
            self.refuse(f"{name} must be in [0, {count}), not {value}")

    def divisible(self, what: str, count: int, unit: int = 1) -> None:
        if count % (self.size * unit):
            why = f" ({self.size} ranks, in vectors of {unit})" if unit > 1 else " ranks"
            self.refuse(f"{what}, {count}, must be divisible by {self.size * unit}{why}")

    def multipliable(self, a: Tensor, bs: list[Tensor], pieces: int = 1) -> None:
        """Checks the product of ``a`` with each B. ``a`` is one of ``pieces`` side by side."""
        if a.dim() < 2:
            self.refuse("A must be a matrix, or a batch of them")
        for b in bs:
            if b.dim() != 2:
                self.refuse("B must be a matrix")
            self.same_dtype(a, B=b)
            self.shaped((a.shape[-1] * pieces, b.shape[1]), B=b)

    def alignment(self, name: str, tensor: Tensor) -> int:
        """Returns the bytes that a GPU kernel would move at a time, and refuses fewer than 4."""
        bits = int(tensor.storage_offset()) * tensor.itemsize | tensor.nbytes | _VECTOR_BYTES
        alignment = bits & -bits
        if alignment < 4:
            self.refuse(f"the offset and size of {name} must be at least 4-byte aligned")
        return alignment

    def join(self, **tensors: Tensor) -> list[Handle]:
        """Does each tensor's rendezvous, as torch's kernels do. Call it after the other checks."""
        for name, tensor in tensors.items():
            if not is_symm_mem_tensor(tensor):
                self.refuse(
                    f"{name} must be allocated with symm_mem.empty() or empty_strided_p2p()"
                )
        return [rendezvous(tensor, self._group_name) for tensor in tensors.values()]


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)

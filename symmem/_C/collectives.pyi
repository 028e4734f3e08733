# With a timeout in seconds, these take any CPU tensor. With None they apply the rules of
# symmem.ops, and return False, having done nothing but check, if the operands are on a GPU.
from collections.abc import Sequence

from torch import Tensor

from . import Group

def barrier(group: Group, timeout: float, /) -> None: ...
def all_reduce(group: Group, tensor: Tensor, op: str, timeout: float | None, /) -> bool: ...
def reduce(group: Group, tensor: Tensor, op: str, root: int, timeout: float | None, /) -> bool: ...
def broadcast(group: Group, tensor: Tensor, root: int, timeout: float | None, /) -> bool: ...
def all_gather(group: Group, out: Tensor, tensor: Tensor, timeout: float | None, /) -> bool: ...
def reduce_scatter(
    group: Group, out: Tensor, tensor: Tensor, op: str, timeout: float | None, /
) -> bool: ...
def all_to_all(group: Group, out: Tensor, tensor: Tensor, timeout: float | None, /) -> bool: ...

# One tensor or None for each rank. Ranks compare `name` and the sizes in bytes, but not dtypes.
def alltoallv(
    group: Group,
    name: str,
    sends: Sequence[Tensor | None],
    receives: Sequence[Tensor | None],
    timeout: float,
    /,
) -> None: ...

"""Each of torch's collectives, in terms of a Transport.

A rank that finds fault with its own arguments refuses, so that the others raise as well.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base import dtypes
from . import chunks
from .chunks import CHUNK_BYTES, slice_each, slices
from .transport import OneHost, Transport, describe, refuse, unusable


def barrier(transport: Transport, timeout: float) -> None:
    transport.barrier(timeout)


def all_reduce(transport: Transport, tensor: Tensor, op: str, timeout: float) -> None:
    if tensor.is_sparse:
        _all_reduce_sparse(transport, tensor, op, timeout)
    elif tensor.nbytes > CHUNK_BYTES and _strided_somewhere(
        transport, describe("all_reduce", tensor, op), [tensor], timeout
    ):
        chunks.run_in_place(lambda chunk: transport.all_reduce(chunk, op, timeout), tensor)
    else:
        transport.all_reduce(tensor, op, timeout)


def reduce(transport: Transport, tensor: Tensor, op: str, root: int, timeout: float) -> None:
    def call(chunk: Tensor) -> None:
        transport.reduce(chunk, op, root, timeout)

    if _large(tensor) and _strided_somewhere(
        transport, describe("reduce", tensor, op, f"root {root}"), [tensor], timeout
    ):
        chunks.run_in_place(call, tensor, keep=transport.group.rank == root)
    else:
        call(tensor)


def broadcast(transport: Transport, tensor: Tensor, root: int, timeout: float) -> None:
    def call(chunk: Tensor) -> None:
        transport.broadcast(chunk, root, timeout)

    if _large(tensor) and _strided_somewhere(
        transport, describe("broadcast", tensor, f"root {root}"), [tensor], timeout
    ):
        chunks.run_in_place(call, tensor, keep=transport.group.rank != root)
    else:
        call(tensor)


def all_gather_single(transport: Transport, out: Tensor, tensor: Tensor, timeout: float) -> None:
    rows = transport.group.size, 1
    _single(transport, "all_gather", transport.all_gather, rows, out, tensor, (), timeout)


def reduce_scatter_single(
    transport: Transport, out: Tensor, tensor: Tensor, op: str, timeout: float
) -> None:
    rows = 1, transport.group.size
    _single(
        transport, "reduce_scatter", transport.reduce_scatter, rows, out, tensor, (op,), timeout
    )


def all_to_all_single(
    transport: Transport,
    out: Tensor,
    tensor: Tensor,
    out_splits: Sequence[int],
    splits: Sequence[int],
    timeout: float,
) -> None:
    """One rank may give splits where another gives none, so even ones take the same path."""
    size = transport.group.size
    problem = (
        unusable(tensor, out)
        or _bad_splits("input", tensor, splits, size)
        or _bad_splits("output", out, out_splits, size)
    )
    if problem:
        refuse(transport, describe("all_to_all", tensor), problem, timeout)

    def split(whole: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
        return whole.detach().split_with_sizes(rows or [len(whole) // size] * size)

    call = f"all_to_all({dtypes.name_of(tensor.dtype)})"
    transport.alltoallv(call, split(tensor, splits), split(out, out_splits), timeout)


def all_to_all(
    transport: Transport, outs: Sequence[Tensor], tensors: Sequence[Tensor], timeout: float
) -> None:
    call = f"all_to_all({dtypes.name_of(tensors[0].dtype) if tensors else ''})"
    _check(transport, call, timeout, [*tensors, *outs], input=tensors, output=outs)
    transport.alltoallv(call, tensors, outs, timeout)


def all_gather(
    transport: Transport, outs: Sequence[Tensor], tensor: Tensor, timeout: float
) -> None:
    call = _describe_list("all_gather", outs, tensor)
    _check(transport, call, timeout, [tensor, *outs], output=outs)
    _check_own(transport, call, outs, tensor, timeout)
    if isinstance(transport, OneHost):
        transport.alltoallv(call, [tensor] * len(outs), outs, timeout)
    else:
        transport.group.gather(call, b"", timeout)
        chunks.run(
            lambda out, given: transport.all_gather(out, given, timeout),
            slice_each(outs),
            slices(tensor),
        )


def reduce_scatter(
    transport: Transport, out: Tensor, tensors: Sequence[Tensor], op: str, timeout: float
) -> None:
    call = _describe_list("reduce_scatter", tensors, out, op)
    _check(transport, call, timeout, [out, *tensors], input=tensors)
    _check_own(transport, call, tensors, out, timeout)
    transport.group.gather(call, b"", timeout)
    chunks.run(
        lambda chunk, given: transport.reduce_scatter(chunk, given, op, timeout),
        slices(out),
        slice_each(tensors),
    )


def gather(
    transport: Transport, outs: Sequence[Tensor], tensor: Tensor, root: int, timeout: float
) -> None:
    call, at_root, with_root = _rooted(transport, "gather", outs, tensor, root, timeout)
    transport.alltoallv(call, with_root, at_root, timeout)


def gather_single(
    transport: Transport, out: Tensor, tensor: Tensor, root: int, timeout: float
) -> None:
    size = transport.group.size
    if transport.group.rank != root:
        gather(transport, (), tensor, root, timeout)
    elif not out.is_contiguous() or out.numel() != size * tensor.numel():
        problem = f"the output must be contiguous, with {size * tensor.numel()} elements"
        refuse(transport, describe("gather", tensor, f"root {root}"), problem, timeout)
    else:
        gather(transport, out.detach().view(size, tensor.numel()).unbind(), tensor, root, timeout)


def scatter(
    transport: Transport, out: Tensor, tensors: Sequence[Tensor], root: int, timeout: float
) -> None:
    call, at_root, with_root = _rooted(transport, "scatter", tensors, out, root, timeout)
    transport.alltoallv(call, at_root, with_root, timeout)


def coalesced(
    transport: Transport,
    collective: Callable[..., None],
    lists: Sequence[Sequence[Any]],
    terms: Sequence[str],
    timeout: float,
) -> None:
    """Runs ``collective`` on the first of each list, then on the second, and so on."""
    counts = {len(each) for each in lists}
    if counts != {1}:
        call = f"{collective.__name__}_coalesced({len(lists[-1])} tensors)"
        if len(counts) > 1:
            refuse(transport, call, f"there are {len(lists[0])} outputs", timeout)
        transport.group.gather(call, b"", timeout)
    for tensors in zip(*lists, strict=True):
        collective(transport, *tensors, *terms, timeout)


def _all_reduce_sparse(transport: Transport, tensor: Tensor, op: str, timeout: float) -> None:
    dtype = dtypes.name_of(tensor.dtype)
    call = f"all_reduce(sparse {dtype}{list(tensor.shape)}, {tensor.sparse_dim()} indices, {op})"
    if op != "sum" or not tensor.is_cpu:
        refuse(transport, call, "sparse tensors can only be summed, on the CPU", timeout)
    own = tensor.detach().coalesce()
    indices, values = own.indices(), own.values()
    counts = [int(each) for each in transport.group.gather(call, b"%d" % len(values), timeout)]
    all_indices = [indices.new_empty(len(indices), count) for count in counts]
    all_values = [values.new_empty(count, *values.shape[1:]) for count in counts]
    all_gather(transport, all_indices, indices, timeout)
    all_gather(transport, all_values, values, timeout)
    total = torch.sparse_coo_tensor(
        torch.cat(all_indices, 1),
        torch.cat(all_values),
        tensor.shape,
        device="cpu",
        check_invariants=False,
    )
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total.coalesce())


def _large(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.itemsize > CHUNK_BYTES


def _strided_somewhere(
    transport: Transport, call: str, tensors: list[Tensor], timeout: float
) -> bool:
    """Whether any rank's tensor is not contiguous, which a Transport would copy whole."""
    if problem := unusable(*tensors):
        refuse(transport, call, problem, timeout)
    strided = not all(tensor.is_contiguous() for tensor in tensors)
    return any(transport.group.gather(call, b"!" * strided, timeout))


def _single(
    transport: Transport,
    name: str,
    collective: Callable[..., object],
    rows: tuple[int, int],
    out: Tensor,
    tensor: Tensor,
    terms: tuple[str, ...],
    timeout: float,
) -> None:
    """``rows`` says how many ranks' shares ``out`` and ``tensor`` hold."""
    out_rows, given_rows = rows
    if (
        (_large(out) or _large(tensor))
        and out.numel() * given_rows == tensor.numel() * out_rows
        and _strided_somewhere(transport, describe(name, tensor, *terms), [tensor, out], timeout)
    ):
        chunks.run(
            lambda chunk, given: collective(chunk, given, *terms, timeout),
            slices(out, out_rows),
            slices(tensor, given_rows),
        )
    else:
        collective(out, tensor, *terms, timeout)


def _rooted(
    transport: Transport,
    name: str,
    listed: Sequence[Tensor],
    tensor: Tensor,
    root: int,
    timeout: float,
) -> tuple[str, Sequence[Tensor | None], Sequence[Tensor | None]]:
    """The call's description, the root's side of it, and every rank's side."""
    rank, size = transport.group.rank, transport.group.size
    call = describe(name, tensor, f"root {root}")
    if not 0 <= root < size:
        refuse(transport, call, f"root is {root}, but the ranks are 0 to {size - 1}", timeout)
    _check(transport, call, timeout, [tensor, *listed], **({name: listed} if rank == root else {}))
    with_root = [tensor if other == root else None for other in range(size)]
    return call, listed if rank == root else [None] * size, with_root


def _describe_list(name: str, listed: Sequence[Tensor], own: Tensor, *terms: str) -> str:
    sizes = [tensor.numel() * tensor.itemsize for tensor in listed]
    shown = f"{len(sizes)} x {sizes[0]}" if len(set(sizes)) == 1 else str(sizes)
    return f"{name}({', '.join([f'{shown} bytes', dtypes.name_of(own.dtype), *terms])})"


def _check(
    transport: Transport,
    call: str,
    timeout: float,
    tensors: list[Tensor],
    **lists: Sequence[Tensor],
) -> None:
    size = transport.group.size
    for name, listed in lists.items():
        if len(listed) != size:
            problem = f"the {name} list has {len(listed)} tensors, but the group has {size} ranks"
            refuse(transport, call, problem, timeout)
    if problem := unusable(*tensors):
        refuse(transport, call, problem, timeout)


def _check_own(
    transport: Transport, call: str, listed: Sequence[Tensor], own: Tensor, timeout: float
) -> None:
    if own.numel() != (expected := listed[transport.group.rank].numel()):
        problem = f"the tensor has {own.numel()} elements, but its place in the list has {expected}"
        refuse(transport, call, problem, timeout)


def _bad_splits(name: str, tensor: Tensor, splits: Sequence[int], size: int) -> str:
    if tensor.dim() == 0:
        return f"the {name} has no dimension to split"
    if not splits:
        uneven = len(tensor) % size
        return f"{size} ranks cannot share the {name}'s {len(tensor)} rows" if uneven else ""
    if len(splits) != size or min(splits) < 0 or sum(splits) != len(tensor):
        return f"{name}_split_sizes is {splits}; expected {size} sizes that add up to {len(tensor)}"
    return ""

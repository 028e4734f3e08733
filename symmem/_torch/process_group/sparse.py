"""The all_reduce of sparse tensors, from dense collectives of the engine."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._base import _C, dtypes


def all_reduce(
    engine: _C.engine.Communicator, ranks: int, tensor: Tensor, summing: bool, timeout: float
) -> None:
    """Sums a sparse tensor. Run it as one task of the queue, so no collective comes between."""
    label = (
        f"all_reduce(sparse {dtypes.name_of(tensor.dtype)}{list(tensor.shape)}, "
        f"{tensor.sparse_dim()} indices)"
    )

    def all_gather(outs: Sequence[Tensor], own: Tensor, problem: str = "") -> None:
        engine.all_gather(outs, own, timeout, label, problem)

    if not (summing and tensor.is_cpu):
        all_gather([], tensor, "sparse tensors can only be summed, on the CPU")
    own = tensor.detach().coalesce()
    indices, values = own.indices(), own.values()
    counts = indices.new_empty(ranks)
    all_gather(counts.unbind(), indices.new_tensor(len(values)))
    all_indices = [indices.new_empty(len(indices), count) for count in counts.tolist()]
    all_values = [values.new_empty(count, *values.shape[1:]) for count in counts.tolist()]
    all_gather(all_indices, indices)
    all_gather(all_values, values)
    total = torch.sparse_coo_tensor(
        torch.cat(all_indices, 1),
        torch.cat(all_values),
        tensor.shape,
        device="cpu",
        check_invariants=False,
    )
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total.coalesce())

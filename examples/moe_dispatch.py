"""A mixture-of-experts layer, written against torch's symmetric-memory API alone.

    torchrun --standalone --nproc-per-node 4 examples/moe_dispatch.py

The ranks form a mesh. Along one axis they hold different experts, and tokens are dispatched to them
and combined again. Along the other, each expert is split in two, and an all-reduce joins the
halves. One line makes it run on CPUs; any even number of ranks will do.
"""

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import symmem; symmem.install()  # The one added line.  # noqa: E702  # isort: skip  # fmt: skip

TOKENS, WIDTH, HIDDEN = 64, 32, 48
EXPERTS_PER_RANK = 2
ALIGNMENT = 8  # Each expert's tokens start at a multiple of this row, as grouped GEMMs want.


def mixture_of_experts(
    tokens: torch.Tensor,
    choices: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    mesh: DeviceMesh,
) -> torch.Tensor:
    """Sends each token through its chosen expert. ``up`` and ``down`` are this rank's shards."""
    experts_group = mesh.get_group("experts").group_name
    halves_group = mesh.get_group("halves").group_name
    ranks = mesh.size(0)
    experts = ranks * EXPERTS_PER_RANK

    # Symmetric tensors have one size on all ranks, so the inbox is sized for the worst case.
    outbox = symm_mem.empty(TOKENS, WIDTH)
    inbox = symm_mem.empty(ranks * TOKENS + EXPERTS_PER_RANK * ALIGNMENT, WIDTH).zero_()
    splits = symm_mem.empty(experts, dtype=torch.int64)
    arrived = symm_mem.empty(2, experts, dtype=torch.int64)
    returned = symm_mem.empty(2, experts, dtype=torch.int64)

    # Dispatch.
    order = choices.argsort(stable=True)
    outbox.copy_(tokens[order])
    splits.copy_(choices.bincount(minlength=experts))
    torch.ops.symm_mem.all_to_all_vdev_2d(outbox, inbox, splits, arrived, experts_group, ALIGNMENT)

    # Each rank computes half of each of its experts, and the all-reduce adds the halves.
    counts, offsets = arrived.view(2, EXPERTS_PER_RANK, ranks)
    for expert in range(EXPERTS_PER_RANK):
        rows = inbox.narrow(0, int(offsets[expert, 0]), int(counts[expert].sum()))
        rows.copy_((rows @ up[expert]).relu() @ down[expert])
    torch.ops.symm_mem.two_shot_all_reduce_(inbox, "sum", halves_group)

    # Combine.
    torch.ops.symm_mem.all_to_all_vdev_2d_offset(inbox, outbox, arrived, returned, experts_group)
    return outbox[order.argsort()]


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh(
        "cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("experts", "halves")
    )
    place, half = mesh.get_local_rank("experts"), mesh.get_local_rank("halves")

    torch.manual_seed(0)  # Every rank makes the whole model, so that it can check its own result.
    experts = mesh.size(0) * EXPERTS_PER_RANK
    router = torch.randn(WIDTH, experts)
    up = torch.randn(experts, WIDTH, HIDDEN) / WIDTH
    down = torch.randn(experts, HIDDEN, WIDTH) / HIDDEN
    tokens = torch.randn(mesh.size(0), TOKENS, WIDTH)[place]
    choices = (tokens @ router).argmax(dim=1)

    own = slice(place * EXPERTS_PER_RANK, (place + 1) * EXPERTS_PER_RANK)
    shards = up[own].chunk(2, dim=2)[half], down[own].chunk(2, dim=1)[half]
    result = mixture_of_experts(tokens, choices, *shards, mesh)

    dense = (tokens.unsqueeze(1) @ up[choices]).relu() @ down[choices]
    torch.testing.assert_close(result, dense.squeeze(1))
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"{TOKENS} tokens a rank through {experts} experts: matches the dense layer")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

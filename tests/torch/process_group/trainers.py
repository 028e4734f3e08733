"""A small transformer, trained in each of torch's parallel styles. Each returns its losses."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble
from torch.distributed.tensor import parallel
from torch.nn import functional

VOCABULARY, WIDTH, HEAD, STEPS = 11, 24, 2, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        normal = self.first_norm(x)
        heads = (
            layer(normal).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


def transformer(blocks=2, sparse=False):
    torch.manual_seed(0)
    embedding = nn.Embedding(VOCABULARY, WIDTH, sparse=sparse)
    return nn.Sequential(embedding, *(Block() for _ in range(blocks)), nn.Linear(WIDTH, VOCABULARY))


def batch(seed, rows=4):
    tokens = torch.randint(VOCABULARY, (rows, 6), generator=torch.Generator().manual_seed(seed))
    return tokens, (tokens + 1) % VOCABULARY


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def descend(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter -= 0.1 * parameter.grad
            parameter.grad = None


def train(model, seed):
    losses = []
    tokens, targets = batch(seed)
    for _ in range(STEPS):
        loss = loss_of(model(tokens), targets)
        loss.backward()
        descend(model.parameters())
        losses.append(loss.item())
    return losses


def ddp(group):
    model = nn.parallel.DistributedDataParallel(
        transformer(sparse=True), process_group=group, bucket_cap_mb=0.01
    )
    return train(model, group.rank())


def fsdp(group):
    return _sharded(DeviceMesh.from_group(group, "cpu"), group.rank())


def hybrid_fsdp(group):
    """Over a mesh that makes its own groups."""
    backend = (dist.get_backend(group), None)
    ranks = torch.arange(group.size()).view(2, -1)
    mesh = DeviceMesh("cpu", ranks, mesh_dim_names=("a", "b"), backend_override=(backend, backend))
    assert dist.get_backend(mesh.get_group("b")) == backend[0]
    return _sharded(mesh, group.rank())


def _sharded(mesh, seed):
    model = transformer()
    for module in (*model[1:-1], model):
        fully_shard(module, mesh=mesh)
    return train(model, seed)


def tensor_parallel(group):
    model, mesh = transformer(), DeviceMesh.from_group(group, "cpu")
    plan = {name: parallel.ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
    for block in model[1:-1]:
        parallel.parallelize_module(block, mesh, plan)
    return train(model, 0)


def zero_bubble(group):
    rank, size = group.rank(), group.size()
    count = 2 * size
    embedding, *parts, head = transformer(count)
    parts[0], parts[-1] = nn.Sequential(embedding, parts[0]), nn.Sequential(parts[-1], head)
    own = range(rank, count, size)
    stages = [PipelineStage(parts[at], at, count, torch.device("cpu"), group=group) for at in own]
    schedule = ScheduleInterleavedZeroBubble(stages, n_microbatches=size, loss_fn=loss_of)
    tokens, targets = batch(0, rows=2 * size)
    means = torch.zeros(STEPS)
    for step in range(STEPS):
        losses = []
        if rank == size - 1:
            schedule.step(target=targets, losses=losses)
            means[step] = torch.stack(losses).mean().item()
        else:
            schedule.step(*[tokens] * (rank == 0))
        descend(parameter for at in own for parameter in parts[at].parameters())
    dist.broadcast(means, group=group, group_src=size - 1)
    return means.tolist()

"""Each rank reads its neighbour's tensor. Run with: torchrun --nproc-per-node 2 examples/ring.py"""

import torch
import torch.distributed as dist

import symmem

dist.init_process_group("gloo")
t = symmem.full((1024,), dist.get_rank(), dtype=torch.float32)
h = symmem.rendezvous(t)
h.barrier()
total = h.get_buffer((h.rank + 1) % h.world_size, t.shape, t.dtype).sum()
del t
assert symmem.num_active_allocations() == 0

print(f"rank {h.rank} read {total:g}\n", end="")
dist.barrier()
dist.destroy_process_group()

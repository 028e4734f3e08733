"""The selftest's Triton kernel. It has a module of its own, since Triton is optional."""

import triton
import triton.language as tl

from ... import triton as nvshmem


@nvshmem.requires_nvshmem
@triton.jit
def pass_on(inbox: tl.tensor, outbox: tl.tensor, count: tl.tensor) -> None:
    nvshmem.put(inbox, outbox, count, (nvshmem.my_pe() + 1) % nvshmem.n_pes())
    nvshmem.barrier_all()

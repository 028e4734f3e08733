"""NVSHMEM 3.9.1's ``nvshmemx_*_sum_reduce_block`` on CPU ranks, with its hazards.

It follows non_abi/device/coll/reduce.cuh, with the default settings. The GPU's form of ``reduce``
runs over it under Triton's interpreter. All operands are in one symmetric tensor.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic

import symmem
from symmem.triton import _gpu

#: NVSHMEM_REDUCE_NVLS_THRESHOLD, in elements.
MOST_IN_ONE_SHOT = 2048
#: NVSHMEM_REDUCE_SCRATCH_SIZE / 2 / sizeof(long).
SEGMENT_BYTES = 32768


@triton.jit
def sum_up(dest, source, count):
    _gpu.reduce(0, dest, source, count, tl.constexpr("sum"))


class DeviceLibrary:
    def __init__(self, heap, *, has_nvswitch):
        self.heap, self.has_nvswitch = heap, has_nvswitch
        self.handle = handle = symmem.rendezvous(heap)
        self.rank, self.size = handle.rank, handle.world_size
        self.heaps = [handle.get_buffer(pe, heap.shape, heap.dtype) for pe in range(self.size)]
        self.algorithms = []
        self.before_waiting = lambda: None

    def stand_in(self):
        _gpu.call = self.call
        for name, each in vars(_gpu).items():
            if tl.core.is_builtin(each):
                setattr(_gpu, name, functools.partial(each, _semantic=interpreter_semantic))

    def call(self, name, team, *arguments):
        name = getattr(name, "value", name)
        if name == "nvshmem_team_n_pes":
            return tl.full([], self.size, tl.int32)
        if name == "nvshmemx_barrier_block":
            self.barrier()
        else:
            assert name.endswith("_sum_reduce_block")
            *addresses, count = (int(each.to(tl.int64)) for each in arguments)
            dest, source = ((at - self.heap.data_ptr()) // self.heap.itemsize for at in addresses)
            algorithm = self.choose(count, in_place=dest == source)
            self.algorithms.append(algorithm.__name__)
            algorithm(dest, source, count)
        return tl.full([], 0, tl.int32)

    def barrier(self):
        self.before_waiting()
        self.handle.barrier()

    def choose(self, count, *, in_place):
        halves = self.heap.itemsize == 2
        if self.has_nvswitch and count * self.heap.itemsize % 4 == 0:
            if count <= MOST_IN_ONE_SHOT and not in_place:
                return self.one_shot
            if not (halves and (count <= self.size or count % self.size)):
                return self.two_shot
        return self.segments

    def multimem(self, targets, dest, source, count):
        """It reads the peers at once, and moves only whole, aligned words of 4 bytes."""
        in_a_word = 4 // self.heap.itemsize
        if dest % in_a_word == 0 and source % in_a_word == 0:
            count -= count % in_a_word
            total = sum(each[source : source + count].float() for each in self.heaps)
            for each in targets:
                each[dest : dest + count] = total

    def one_shot(self, dest, source, count):
        self.multimem([self.heap], dest, source, count)
        self.barrier()

    def two_shot(self, dest, source, count):
        share, rest = divmod(count, self.size)
        first, own = share * self.rank, share + rest * (self.rank == self.size - 1)
        self.multimem(self.heaps, dest + first, source + first, own)
        self.barrier()

    def segments(self, dest, source, count):
        """In each round, a rank gets a segment of ``source`` from as many peers as fit."""
        self.heap[dest : dest + count] = self.heap[source : source + count].clone()
        room = SEGMENT_BYTES // self.heap.itemsize
        for first in range(0, count, room):
            length = min(room, count - first)
            for distances in torch.arange(1, self.size).split(room // length):
                self.barrier()
                senders = [self.heaps[self.rank - each] for each in distances]
                received = sum(each[source + first :][:length] for each in senders)
                self.barrier()
                self.heap[dest + first :][:length] += received

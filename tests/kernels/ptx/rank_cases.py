"""Barriers, flags and multimem between three ranks."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

import symmem
from symmem._runtime import multicast
from symmem._runtime.context import context
from tests.races.support import report_of

from .common import asm, once, refused, site, swap_when, sync_threads, thread

RANK, WORLD = dist.get_rank(), dist.get_world_size()


def shared(values, group=None):
    """A symmetric copy of the values, once every rank has made its own; and its handle."""
    tensor = symmem.empty(values.shape, dtype=values.dtype).copy_(values)
    handle = symmem.rendezvous(tensor, group)
    handle.barrier()
    return tensor, handle


@triton.jit
def barrier(pads, rank, world, send: tl.constexpr, wait: tl.constexpr):
    peers, first = tl.arange(0, 4), tl.program_id(0) * world + 64
    pads = pads.to(tl.pointer_type(tl.int64))
    theirs = tl.load(pads + peers, peers < world).to(tl.pointer_type(tl.int32))
    ours = tl.load(pads + rank).to(tl.pointer_type(tl.int32))
    sync_threads()
    if thread() < world:
        swap_when(theirs + first + rank, 0, 1, send)
        swap_when(ours + first + peers, 1, 0, wait)
    sync_threads()


@triton.jit
def _sum(out, data, buffers, pads, rank, world, send: tl.constexpr, wait: tl.constexpr):
    index = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(data + index, index * (rank + 1))
    barrier(pads, rank, world, send, wait)
    total = tl.zeros([8], tl.int32)
    for peer in range(world):
        address = tl.load(buffers.to(tl.pointer_type(tl.int64)) + peer)
        total += asm("ld.global.b32 $0, [$1];", "=r,l", (address + 4 * index,))
    tl.store(out + index, total)


def check_a_barrier_and_its_orders():
    for send, wait, racy in [
        ("release.sys", "acquire.sys", False),
        ("relaxed.sys", "acquire.sys", True),
        ("release.sys", "relaxed.sys", True),
        ("release.gpu", "acquire.gpu", True),
    ]:
        out = torch.zeros(32, dtype=torch.int32)
        data, handle = shared(out)
        where = handle.buffer_ptrs_dev, handle.signal_pad_ptrs_dev
        report = report_of(_sum[(4,)], out, data, *where, RANK, WORLD, send, wait)
        assert out.tolist() == [6 * each for each in range(32)]
        assert (report is not None) == racy, (send, wait, report)
        if racy and "gpu" not in send:
            assert re.search(rf"read by rank \d at {site('asm', asm)} \(ld.global.b32", report), (
                report
            )


@triton.jit
def _message(words, text: tl.constexpr):
    if thread() == 0:
        asm(text, "=r,l", (words,))


def check_a_flag_and_its_fences():
    for before, send, wait, after, racy in [
        ("", "st.release.sys", "ld.acquire.sys", "", False),
        ("fence.acq_rel.sys;", "st.relaxed.sys", "ld.volatile", "membar.sys;", False),
        ("membar.sys;", "red.sys.add", "ld.acquire.sys", "", False),
        ("membar.gl;", "st.relaxed.sys", "ld.acquire.sys", "", True),
        ("", "st.volatile", "ld.acquire.sys", "", True),
        ("", "st.release.sys", "ld.volatile", "", True),
        ("", "st.release.sys", "ld.acquire.gpu", "", True),
    ]:
        words, handle = shared(torch.zeros(4, dtype=torch.int32))
        texts = [
            f"st.v2.b32 [$1+8], {{4, 5}}; {before} {send}.u32 [$1], 1;",
            f"{{.reg .pred p; poll: {wait}.u32 $0, [$1]; setp.eq.u32 p, $0, 0; @p bra poll;}}"
            f"{after} ld.b32 $0, [$1+12]; st.b32 [$1+4], $0;",
            "",
        ]
        report = report_of(_message[(1,)], handle.buffer_ptrs[1], texts[RANK])
        assert (report is not None) == racy, (before, send, wait, after, report)
        assert words.tolist() == ([1, 5, 4, 5] if RANK == 1 else [0] * 4)


@triton.jit
def _count(counter):
    asm("red.sys.add.noftz.f16x2 [$1], $2;", "=r,l,r", (counter, 0x3C003C00))


def check_atomics_between_ranks_lose_nothing():
    counter, handle = shared(torch.zeros(2, dtype=torch.float16))
    _count[(5,)](handle.buffer_ptrs[0])
    handle.barrier()
    assert RANK or counter.tolist() == [5 * 128 * WORLD] * 2


@triton.jit
def _waits(words):
    if thread() < 2:
        swap_when(words + tl.arange(0, 2), 3, 4, "acquire.sys")


def check_a_wait_that_nothing_ends():
    words, _handle = shared(torch.tensor([3, 7], dtype=torch.int32))
    message = (
        rf"cas.b32 at {site('swap', swap_when)}, .*setp.ne.b32 missed, seen, 3;.*\(7 from byte 4 of"
    )
    with (
        mock.patch.object(type(context.heaps), "timeout", return_value=0.2),
        pytest.raises(symmem.PeerTimeoutError, match=message),
    ):
        _waits[(1,)](words)
    assert words.tolist() == [4, 7]
    dist.barrier()


@triton.jit
def _all_reduce(address, pads, rank, world, count, how: tl.constexpr, send: tl.constexpr):
    """Each rank reduces a share of the vectors, one to a thread, and stores it on all."""
    text: tl.constexpr = f"""{{
        .reg .b32 r<4>;
        multimem.ld_reduce.global.{how} {{r0, r1, r2, r3}}, [$1];
        multimem.st.global.v4.f32 [$1], {{r0, r1, r2, r3}};
    }}"""
    vector = thread() * world + rank
    if vector < count:
        asm(text, "=r,l", (address.to(tl.pointer_type(tl.int8)) + 16 * vector,))
    barrier(pads, rank, world, send, "acquire.sys")


def multicast_of(handle):
    return multicast.address_of(handle._native)


def check_multimem_all_reduce():
    for how, dtype, reduce in [
        ("add.v4.f32", torch.float32, sum),
        ("add.acc::f32.v4.bf16x2", torch.bfloat16, lambda ranks: sum(ranks.float())),
        ("add.v4.bf16x2", torch.bfloat16, sum),
        ("add.acc::f32.v4.f16x2", torch.float16, lambda ranks: sum(ranks.float())),
        ("max.v4.f16x2", torch.float16, lambda ranks: ranks.amax(0)),
    ]:
        ranks = torch.randn(WORLD, 80, generator=torch.Generator().manual_seed(1)).to(dtype)
        data, handle = shared(ranks[RANK])
        arguments = multicast_of(handle), handle.signal_pad_ptrs_dev, RANK, WORLD, data.nbytes // 16

        def run(send, arguments=arguments, how=how, data=data):
            _all_reduce[(1,)](*arguments, how, send)
            return data.clone()

        assert torch.equal(run("release.sys"), reduce(ranks).to(dtype)), how
        handle.barrier()
    assert report_of(run, "release.sys") is None
    assert "multimem.st.global.v4.f32" in report_of(run, "relaxed.sys")


def check_multimem_on_integers_and_in_a_group():
    words, handle = shared(torch.tensor([1 << RANK, -RANK, 0]))
    address = multicast_of(handle)
    assert address == multicast_of(symmem.rendezvous(words[1:]))
    assert once("multimem.ld_reduce.relaxed.sys.or.b64 $0, [$1];", address) == 7
    assert once("multimem.ld_reduce.acquire.sys.min.s64 $0, [$1];", address + 8) == -2
    once("multimem.red.release.sys.global.add.u64 [$1+16], 2;", address)
    handle.barrier()
    assert words[2] == 2 * WORLD
    pair = dist.new_group([0, 2])
    if RANK != 1:
        in_pair = symmem.rendezvous(words, pair)
        assert once("multimem.ld_reduce.add.u64 $0, [$1];", multicast_of(in_pair)) == 5
    dist.barrier()


@triton.jit
def _plain_load(address):
    tl.load(address.to(tl.pointer_type(tl.int32)))


def check_multimem_needs_a_multicast_address_and_nothing_else_takes_one():
    words, handle = shared(torch.zeros(2, dtype=torch.int64))
    address, store = multicast_of(handle), "multimem.st.b64 [$1], 1;"
    for wrong in (words, handle.buffer_ptrs[1], torch.zeros(2)):
        with refused(f"multimem.st.b64 at {site('asm', asm)} needs a multicast address"):
            once(store, wrong)
    with refused("needs a multicast address, but was given the address 0x0"):
        once(f"mov.b64 $0, {handle.multicast_ptr}; multimem.st.b64 [$0], 1;", words)
    for offset in (16, -8):
        with refused(f"reaches bytes {offset} to {offset + 8} of the multicast .* which has 16"):
            once(store, address + offset)
    with refused("st.b64 at .* touches the multicast .*, which only multimem instructions"):
        once("st.b64 [$1], 1;", address)
    with refused("tl.load at .* touches the multicast"):
        _plain_load[(1,)](address)
    handle.barrier()
    assert not words.any()
    del words
    with pytest.raises(symmem.StaleHandleError, match=r"multimem.st.b64 at .* has been released"):
        once(store, address)
    with pytest.raises(symmem.StaleHandleError):
        multicast_of(handle)

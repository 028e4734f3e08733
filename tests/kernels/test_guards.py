"""Kernels without ``@requires_nvshmem`` get bounds and deadlines if they reach symmetric memory."""

import functools
import os
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import BackendUnavailableError, InvalidArgumentError, PeerTimeoutError, StaleHandleError
from symmem.testing import assert_all_freed, run_ranks
from tests.backends.contract.model import paused_collector

from . import support
from .support import interpret, raises, shared

line = functools.partial(support.line, file="plain.py")


def kernels():
    import symmem.triton  # noqa: F401

    from . import plain

    return plain


def ways_to_a_peer(tensor, handle, peer):
    """Each way, with its argument and with what must outlive the launch."""
    view, array = handle.get_buffer(peer, [8], torch.int32), handle.buffer_ptrs_dev
    inner = torch.tensor([array])
    return [
        ("tensor", view, None),
        ("tuple", (tensor, view), None),
        ("address", view.data_ptr(), None),
        ("array", array, None),
        ("array", torch.tensor(handle.buffer_ptrs), None),
        ("array, adding before the cast", array, None),
        ("array, as a block", array, None),
        ("array in an array", torch.tensor([inner.data_ptr()]), inner),
        ("integer of a pointer", view, None),
        ("aligned by a mask", view, None),
        ("aligned by division", view, None),
        ("counted in elements", view, None),
        ("clamped and joined", view, None),
        ("low bits added", view, None),
        ("low bits joined", view, None),
        ("from its halves", view, None),
        ("split after the offset", view, None),
        ("offset in the low half", view, None),
        ("split and joined in PTX", view, None),
        ("multiplied from the left", view, None),
        ("translated", (tensor, array), None),
    ]


def test_every_way_to_a_peer_is_bound_to_the_allocation_of_its_base():
    def check(plain, peer):
        (tensor, site), (neighbour, _) = shared(8, torch.int32), shared(8, torch.int32)
        handle = symmem.rendezvous(tensor)
        start = handle.buffer_ptrs[peer]
        into_neighbour = (symmem.rendezvous(neighbour).buffer_ptrs[peer] - start) // 4
        into_pad = (handle.signal_pad_ptrs[peer] - start) // 4
        for way, given, _ in ways_to_a_peer(tensor, handle, peer):
            for shift in (5, -1, into_pad, into_neighbour):
                reach = f"bytes {4 * shift} to {4 * shift + 16} of the tensor allocated at {site}"
                with raises(InvalidArgumentError, line("fill"), f"{reach} on rank {peer}"):
                    plain.fill[(1,)](way, given, peer, shift)
            plain.fill[(1,)](way, given, peer, 4)
            handle.barrier()
            assert (tensor.tolist(), neighbour.any()) == ([0] * 4 + [1] * 4, False), way
            tensor.zero_()
            handle.barrier()
        for kernel in (plain.tuned, plain.guessed):
            with raises(InvalidArgumentError, "bytes 20 to 36", site):
                kernel[(1,)]("array", handle.buffer_ptrs_dev, peer, 5)
        with raises(InvalidArgumentError, "bytes 16 to 24 of the buffer_ptrs_dev of", site):
            plain.fill[(1,)]("array", handle.buffer_ptrs_dev, 2, 0)
        with raises(InvalidArgumentError, "of the signal pad of", site):
            plain.fill[(1,)]("array", handle.signal_pad_ptrs_dev, peer, -1)
        with raises(InvalidArgumentError, "address 0x0, which is in no"):
            plain.fill[(1,)]("address", handle.multicast_ptr, peer, 0)

        distance = (tensor, (start - tensor.data_ptr()) // 4)
        with raises(InvalidArgumentError, line("fill"), site):
            plain.fill[(1,)]("distance", distance, peer, 5)
        plain.fill[(1,)]("distance", distance, peer, 0)
        handle.barrier()
        assert tensor.tolist() == [1] * 4 + [0] * 4

    def body(rank):
        with paused_collector():
            check(kernels(), 1 - rank)
            assert symmem.num_active_allocations() == 0

    interpret(body, 2)


def test_descriptors_subgroups_and_stale_addresses():
    def body(rank):
        from triton.tools.tensor_descriptor import TensorDescriptor

        plain, peer, group = kernels(), 1 - rank, dist.new_group([0, 1])
        tensor = symmem.zeros(4, dtype=torch.int32)
        handle = symmem.rendezvous(tensor, group)
        array, addresses = handle.buffer_ptrs_dev, handle.buffer_ptrs
        with raises(InvalidArgumentError, "bytes 4 to 20", f"its group's rank {peer}"):
            plain.fill[(1,)]("array", array, peer, 1)
        view = handle.get_buffer(peer, [4], torch.int32)
        with raises(InvalidArgumentError, "bytes 0 to 32", "test_guards.py"):
            plain.fill_descriptor[(1,)](TensorDescriptor(view, [8], [1], [8]))
        with raises(InvalidArgumentError, line("early"), "bytes 0 to 8 of the ordinary tensor"):
            plain.overrun_then_reach[(1,)](torch.zeros(1), addresses[peer])

        stale = [("array", array), ("array", torch.tensor(addresses))]
        stale += [("address", each) for each in addresses]
        del tensor, view
        for settle in (dist.barrier, symmem.collect, symmem.finalize):
            settle()
            for way, given in stale:
                with raises(StaleHandleError, "plain.py:", "test_guards.py:", "released"):
                    plain.fill[(1,)](way, given, peer, 0)

    interpret(body, 2)


def test_a_timeout_says_what_each_program_wanted_and_saw():
    def body(rank):
        plain = kernels()
        symmem.init(timeout=0.3)
        words, site = shared(3, torch.int32)
        words.copy_(torch.tensor([2, 3, 7]))
        handle = symmem.rendezvous(words)
        with pytest.raises(PeerTimeoutError) as caught:
            plain.wait_for_turns[(3,)](handle.buffer_ptrs_dev, 0)
        tensor = f"the tensor allocated at {site}"
        assert str(caught.value).splitlines() == [
            f"in program (0, 0, 0), tl.atomic_cas at {line('cas')}, in `while tl.atomic_cas(word, "
            "turn, 0) != turn` with turn = 5, was still reading the same value "
            f"(2 from byte 0 of {tensor}) after 0.3 s",
            f"  in program (1, 0, 0), tl.load at {line('volatile')}, in `while tl.load(word, "
            "volatile=True) < turn` with turn = 6, was still reading the same value "
            f"(3 from byte 4 of {tensor}) (a timeout error)",
        ]
        flags = torch.zeros(5, dtype=torch.int32)
        for array in (handle.buffer_ptrs_dev, torch.tensor(handle.buffer_ptrs)):
            with raises(PeerTimeoutError, "program (3, 0, 0)", "byte 16 of the ordinary tensor"):
                plain.relay[(4,)](flags, array)
        flags[-1] = 1
        plain.relay[(4,)](flags, handle.buffer_ptrs_dev)
        assert flags.all()

    interpret(body, 1)


def test_other_kernels_have_no_bounds_and_no_deadline():
    def body(rank):
        plain = kernels()
        symmem.init(timeout=0.05)
        whole = torch.zeros(8, dtype=torch.int32)
        plain.fill[(1,)]("tensor", torch.from_numpy(whole.numpy()[:2]), 0, 0, unknown_option=1)
        plain.fill[(1,)]("array", torch.tensor([whole.data_ptr()]), 0, 4)
        assert whole.all()
        plain.store_a_pointer[(1,)](table := torch.tensor([0]), whole)
        assert table.item() == whole[1:].data_ptr()
        flags = torch.zeros(2, dtype=torch.int32)
        threading.Timer(0.3, flags[1].fill_, [1]).start()
        plain.relay[(1,)](flags, 0)
        assert flags.all()
        threads = []
        plain.name_the_thread[(2,)](threads)
        assert threads == [threading.current_thread()] * 2

    interpret(body, 1, backend=None)


@pytest.mark.parametrize("triton_first", [False, True])
def test_install_is_enough(triton_first):
    def body(rank):
        if triton_first:
            import triton  # noqa: F401
        symmem.install()
        assert ("triton" in sys.modules) == triton_first
        from torch.distributed import _symmetric_memory as symm_mem

        from . import plain

        tensor = symm_mem.empty(4, dtype=torch.int32, device="cpu")
        handle = symm_mem.rendezvous(tensor, dist.group.WORLD)
        with raises(InvalidArgumentError, "bytes 4 to 20"):
            plain.fill[(1,)]("array", handle.buffer_ptrs_dev, 0, 1)

    interpret(body, 1)


def test_a_launch_that_fails_to_start_leaves_the_interpreter_free():
    from symmem._runtime.context import context
    from symmem._runtime.observers import Observer

    class Broken(Observer):
        def kernel(self, *arguments):
            raise RuntimeError("broken")

    def body(rank):
        plain = kernels()
        symmem.init(timeout=0.3)
        tensor, _ = shared(4, torch.int32)
        context.add_observer(broken := Broken())
        with raises(RuntimeError, "broken"):
            plain.fill[(1,)]("tensor", tensor, 0, 0)
        context.remove_observer(broken)
        plain.fill[(1,)]("tensor", tensor, 0, 0)
        assert tensor.all()
        del tensor
        assert_all_freed()

    interpret(body, 1)


def test_only_the_latest_released_mappings_are_remembered():
    from symmem._runtime.context import context

    def body(rank):
        kept, site = shared(4, torch.int32)
        array = symmem.rendezvous(kept).buffer_ptrs_dev
        for _ in range(200):
            symmem.rendezvous(symmem.empty(1))
        assert not context.mappings.newest_first()
        plain = kernels()  # A rendezvous may come before Triton's import.
        for _ in range(1200):
            symmem.rendezvous(symmem.empty(1))
        assert 256 <= len(context.mappings.newest_first()) <= 514
        with raises(InvalidArgumentError, "buffer_ptrs_dev of", site):
            plain.fill[(1,)]("array", array, 1, 0)

    interpret(body, 1)


def test_a_program_for_gpus_is_left_alone_though_torch_imports_the_interpreter():
    from symmem._runtime.context import context

    def body(rank):
        os.environ["TRITON_INTERPRET"] = "0"
        import triton
        import triton.language as tl
        from triton.runtime import interpreter  # noqa: F401

        owners = [tl, tl.core, tl.math, tl.tensor, tl.constexpr, tl.semantic.TritonSemantic]
        owners += [triton.JITFunction, triton.runtime.Autotuner]
        before = [dict(vars(each)) for each in owners]
        plain, (tensor, site) = kernels(), shared(4, torch.int32)
        changed = [
            name
            for owner, members in zip(owners, before, strict=True)
            for name, each in vars(owner).items()
            if members.get(name) is not each
        ]
        assert changed == ["_bench"]
        tuner = triton.autotune([triton.Config({})], key=[])(plain.fill)
        tuner.nargs, tuner.do_bench = {}, lambda *_, **__: "timed"
        assert tuner._bench(config=tuner.configs[0]) == "timed"
        assert not context.mappings.newest_first()

        triton.knobs.runtime.interpret = True
        array = symmem.rendezvous(tensor).buffer_ptrs_dev
        with raises(InvalidArgumentError, "buffer_ptrs_dev of", site):
            triton.jit(plain.entry.fn)[(1,)](array, 1)

    run_ranks(body, 1)


@pytest.mark.parametrize("missing", ["_tuple_create", "ScanOps"])
def test_an_unknown_interpreter_raises_only_when_a_kernel_is_interpreted(missing):
    def main(rank):
        os.environ["TRITON_INTERPRET"] = "0"
        from triton.runtime import interpreter

        delattr(interpreter, missing)
        import symmem.triton  # noqa: F401

        os.environ["TRITON_INTERPRET"] = "1"
        with raises(BackendUnavailableError, "written for Triton", missing):
            kernels().fill[(1,)]("tensor", torch.zeros(4, dtype=torch.int32), 0, 0)

    run_ranks(main, 1, backend=None)

"""What only some versions of Triton have. CI runs 3.9, and 3.8 beside the newest torch."""

import functools
import importlib.metadata

import pytest
import torch

import symmem
from symmem import InvalidArgumentError, PeerTimeoutError
from symmem.testing import run_ranks

from . import support
from .support import interpret, raises, shared

line = functools.partial(support.line, file="atomics.py")

IS_NEW = tuple(map(int, importlib.metadata.version("triton").split(".")[:2])) >= (3, 9)
with_new_atomics = pytest.mark.skipif(not IS_NEW, reason="Triton has these atomics from 3.9")


def kernels():
    import symmem.triton  # noqa: F401

    from . import atomics

    return atomics


@with_new_atomics
def test_atomic_loads_stores_and_polls_have_bounds_and_a_deadline():
    def body(rank):
        atomics, out = kernels(), torch.zeros(2, dtype=torch.bool)
        symmem.init(timeout=0.2)
        for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64):
            (short, site), whole = shared(4, dtype), torch.arange(-4, 4).to(dtype)
            reach = f"to {5 * dtype.itemsize} of the tensor allocated at {site}"
            with raises(InvalidArgumentError, f"tl.atomic_load at {line('load')}", reach):
                atomics.copy[(1,)](whole, short, 5, 0)
            with raises(InvalidArgumentError, f"tl.atomic_store at {line('store')}", reach):
                atomics.copy[(1,)](short, whole, 8, 5)
            assert not short.any()
            atomics.copy[(1,)](short, whole, 8, 3)
            assert short.tolist() == [*whole[:3].tolist(), 0]

        flags, site = shared(2, torch.int16)
        flags.copy_(torch.tensor([-2, 3]))
        with raises(InvalidArgumentError, f"tl.atomic_poll at {line('poll')}", "bytes 4 to 6"):
            atomics.poll[(1,)](out, flags[1:], 0)
        for timeout in (None, 3600 * 10**9):
            with raises(
                PeerTimeoutError,
                f"tl.atomic_poll at {line('poll')}, waiting for -1, was still reading the same "
                f"value (3 from byte 2 of the tensor allocated at {site}) after 0.2 s",
            ):
                atomics.poll[(1,)](out, flags, -2, timeout)
        with raises(PeerTimeoutError, "tl.atomic_poll at", "waiting for 7 and 8"):
            atomics.poll[(1,)](out, flags, 7)
        for way in ("load", "poll"):
            with raises(PeerTimeoutError, f"tl.atomic_{way} at {line(f'spin on a {way}')}"):
                atomics.spin[(1,)](flags, way)

    interpret(body, 1)


@with_new_atomics
def test_a_poll_lets_other_programs_run_and_a_timed_one_ends_by_itself():
    class NoHope:
        state = None

        def why_hopeless(self, state, *, is_shared):
            before, self.state = self.state, state()
            return ", and nothing can end that" if self.state == before else ""

    def body(rank):
        from symmem.triton._interpreter import programs

        atomics, out = kernels(), torch.zeros(2, dtype=torch.bool)
        for timeout in (None, 3600 * 10**9):
            flags, _ = shared(4, torch.int32)
            flags[-1] = 1
            atomics.relay[(3,)](flags, timeout)
            assert flags.all()
        # As under emulation, which knows when no rank is left to write a flag.
        programs.Programs.watch_stall, programs._CHECK_PEERS_AFTER = NoHope, 0
        with raises(PeerTimeoutError, "nothing can end that"):
            atomics.poll[(1,)](out, flags, 0)
        for timeout in (0, 50_000_000):
            atomics.poll[(1,)](out.zero_(), flags, 0, timeout)
            assert out.tolist() == [False, True]
        atomics.give_up[(1,)](flags, 5)
        with raises(PeerTimeoutError, "nothing can end that"):
            atomics.spin[(1,)](flags, "poll")

    interpret(body, 1)


@pytest.mark.every_torch
def test_an_atomic_in_one_thread_is_refused_if_the_compiler_gives_it_a_barrier():
    cases = [("xchg", "release"), ("xchg", "relaxed")]
    if IS_NEW:
        cases += [("load", None), ("store", None), ("store", "relaxed"), ("poll", "relaxed")]

    def compiled(rank):
        import triton
        from triton.backends.compiler import GPUTarget

        from .atomics import in_one_thread

        signature = {"flag": "*i32", "name": "constexpr", "sem": "constexpr"}
        sources = (
            triton.compiler.ASTSource(in_one_thread, signature, {"name": name, "sem": sem})
            for name, sem in cases
        )
        target = GPUTarget("cuda", 90, 32)
        return ["bar.sync" in triton.compile(each, target=target).asm["ptx"] for each in sources]

    def interpreted(rank):
        def is_refused(case):
            try:
                kernels().in_one_thread[(1,)](torch.ones(1, dtype=torch.int32), *case)
            except InvalidArgumentError as error:
                return "needs all 128 threads" in str(error)
            return False

        return [is_refused(each) for each in cases]

    has_barriers = run_ranks(compiled, 1, backend=None, timeout=300)
    assert interpret(interpreted, 1, backend=None) == has_barriers


def test_an_atomic_of_a_later_triton_is_refused():
    def body(rank):
        from triton.runtime import interpreter

        interpreter.InterpreterBuilder.create_atomic_later = lambda self: None
        kernels()
        with raises(InvalidArgumentError, "tl.atomic_later at", "symmem cannot check it"):
            interpreter.interpreter_builder.create_atomic_later()

    interpret(body, 1, backend=None)


@pytest.mark.every_torch
@pytest.mark.skipif(IS_NEW, reason="Triton 3.9 has no block pointers")
def test_block_pointers_have_bounds_and_pad_narrow_floats():
    def body(rank):
        from .narrow import HALVES, same, small, storing

        kernels()

        def load(x, length):
            block = f"tl.make_block_ptr(px, [{length}], [1], [0], [16], [0])"
            text = f"tl.load({block}, boundary_check=[0], padding_option='nan')"
            storing(text, [()], (16,))[(1,)](out := torch.empty(16, dtype=x.dtype), x)
            return out

        for dtype in HALVES:
            x, site = shared(5, dtype)
            x.copy_(small(5, dtype=dtype))
            same(load(x, 5), torch.cat([x, x.new_full([11], torch.nan)]))
            with raises(InvalidArgumentError, "bytes 0 to 12", site):
                load(x, 6)

    interpret(body, 1)

import re
from traceback import format_exception
from unittest import mock

import pytest
import torch

import symmem
from symmem.testing import RaceError, assert_no_races, run_ranks

from .support import interpret, line, raises, shared


def send_as_a_gpu_does(word):
    import triton.language as tl

    from symmem.triton._barrier import _SENDING_PTX

    tl.inline_asm_elementwise(_SENDING_PTX, "=&r,l", [word], tl.int32, False, 1)


def test_it_orders_programs_and_can_be_used_again_at_once():
    def body(rank):
        from . import meeting

        (tensor, site), out = shared(6, torch.int32), torch.zeros(6, dtype=torch.int32)
        handle = symmem.rendezvous(tensor)
        arguments = out, handle.buffer_ptrs_dev, handle.signal_pad_ptrs_dev, rank, 3
        with assert_no_races():
            for _ in range(2):
                meeting.add_up_rounds[(3, 2)](*arguments, 2, True)
                handle.barrier()  # It shares channel 0 with the first program.
        assert out.tolist() == [9 + 6 * program for program in range(6)]
        assert not handle.get_signal_pad(rank, dtype=torch.int32)[3:].any()
        with mock.patch("symmem.triton._barrier._send", send_as_a_gpu_does), assert_no_races():
            meeting.add_up_rounds[(2,)](out.zero_(), *arguments[1:], 2, True)
            handle.barrier()
        assert out.tolist() == [9, 15, 0, 0, 0, 0]
        with raises(RaceError, "meeting.py"), assert_no_races():
            meeting.add_up_rounds[(1,)](*arguments, 2, False)

        pads = torch.tensor(handle.signal_pad_ptrs)
        meeting.meet[(2, 1, 2)](pads, rank, 3)
        programs = handle.signal_pad_size // 12 + 1
        with raises(
            symmem.InvalidArgumentError,
            f"program_barrier at {line('meet', 'meeting.py')} needs {12 * programs} bytes",
            f"the signal pad of the tensor allocated at {site} has {handle.signal_pad_size}",
            "set_signal_pad_size",
        ):
            meeting.meet[(programs,)](pads, rank, 3)
        with raises(symmem.InvalidArgumentError, "needs pointers to signal pads"):
            meeting.meet[(1,)](handle.buffer_ptrs_dev, rank, 3)
        with raises(symmem.InvalidArgumentError, "program_barrier needs num_ctas=1"):
            meeting.meet[(1,)](pads, rank, 3, num_ctas=2)
        handle.barrier()

        symmem.set_signal_pad_size(2 * handle.signal_pad_size)
        larger, _ = shared(1)
        pads = symmem.rendezvous(larger).signal_pad_ptrs_dev
        with raises(symmem.InvalidArgumentError, f"count on only {handle.signal_pad_size}"):
            meeting.meet[(programs,)](pads, rank, 3)
        with raises(symmem.InvalidArgumentError, "count on only 12", "signal_pad_size"):
            meeting.meet[(2,)](pads, rank, 3, 12)
        meeting.meet[(2,)](pads, rank, 3, 24)

    interpret(body, 3)


@pytest.mark.slow
def test_on_a_gpu_it_releases_and_acquires_at_system_scope_without_nvshmem():
    def body(rank):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        from . import meeting

        symmem.set_signal_pad_size([20000, 1000][rank])

        def compiled(kernel, *types, options=None, **constants):
            kinds = [*types, *["constexpr"] * len(constants)]
            source = ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants)
            code = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm
            return {stage: code[stage] for stage in ("ttir", "ptx")}

        with pytest.raises(triton.CompilationError) as refused:
            compiled(
                meeting.meet, "*i64", options={"num_ctas": 2}, rank=1, world_size=2, pad_size=8
            )
        assert "program_barrier needs num_ctas=1" in "".join(format_exception(refused.value))
        return (
            compiled(meeting.add_up_rounds, "*i32", "i64", "i64", *["i32"] * 3, meet_again=True),
            compiled(meeting.meet, "*i64", rank=1, world_size=2, pad_size=20000),
            meeting.meet.cache_key,
        )

    (usual, given, key), (lowered, _, its_key) = run_ranks(body, 2, backend=None, timeout=500)
    for each, size in ((usual, 9216), (given, 20000), (lowered, 1000)):
        assert f"arith.constant {size} : i64" in each["ttir"]
        assert "__assertfail" in each["ptx"]
    assert key != its_key
    ptx = usual["ptx"]
    assert ".target sm_90" in ptx
    assert "nvshmem" not in re.sub(r"//.*|\.file.*", "", ptx)
    # PCIe has no atomics, so the only ones take signals from this rank's own pad.
    assert re.findall(r"\batom\.\S+", ptx) == ["atom.global.acquire.sys.cas.b32"] * 2
    assert re.search(
        r"(?s)st\.global.*bar\.sync.*st\.release\.sys.*acquire\.sys.*bar\.sync.*ld\.global", ptx
    )

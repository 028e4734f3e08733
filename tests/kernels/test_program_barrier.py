import re

import pytest
import torch

import symmem
from symmem.testing import RaceError, assert_no_races, run_ranks

from .support import interpret, line, raises, shared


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
        handle.barrier()

    interpret(body, 3)


@pytest.mark.slow
def test_on_a_gpu_it_releases_and_acquires_at_system_scope_without_nvshmem():
    def body(rank):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        from . import meeting

        def compiled(kernel, *types, **constants):
            kinds = [*types, *["constexpr"] * len(constants)]
            source = ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants)
            return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]

        return (
            compiled(meeting.add_up_rounds, "*i32", "i64", "i64", *["i32"] * 3, meet_again=False),
            compiled(meeting.meet, "*i64", rank=1, world_size=2, pad_size=9216),
        )

    ((ptx, with_a_size),) = run_ranks(body, 1, backend=None, timeout=500)
    assert ".target sm_90" in ptx
    assert "nvshmem" not in re.sub(r"//.*|\.file.*", "", ptx)
    assert set(re.findall(r"atom\.\S+", ptx)) == {
        "atom.global.release.sys.cas.b32",
        "atom.global.acquire.sys.cas.b32",
    }
    assert re.search(
        r"(?s)st\.global.*bar\.sync.*release\.sys.*acquire\.sys.*bar\.sync.*ld\.global", ptx
    )
    assert "__assertfail" in with_a_size
    assert "__assertfail" not in ptx

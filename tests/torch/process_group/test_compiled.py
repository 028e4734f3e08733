"""A functional all_reduce on symmetric input: eager, compiled, and from an AOTInductor package."""

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.every_torch, pytest.mark.with_dynamo]


class Total(torch.nn.Module):
    def forward(self, tensor):
        operators = torch.ops._c10d_functional
        return operators.wait_tensor(operators.all_reduce(tensor, "sum", "0"))


def check(function, rank, size):
    """A thousand calls, on new symmetric input each time."""

    def call(step):
        tensor = symmem.full((4096,), float(step + rank))
        total = function(tensor)
        assert total[0] == total[-1] == size * step + sum(range(size))
        assert tensor[0] == step + rank

    symmem.reset_peak_memory_stats()
    call(0)
    first = symmem.memory_stats()
    for step in range(1000):
        call(step)
        assert symmem.num_active_allocations() == 0
    last = symmem.memory_stats()
    assert last.peak_active_bytes == first.peak_active_bytes == 4 * 4096
    assert last.peak_reserved_bytes == first.peak_reserved_bytes
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


def test_functional_all_reduce(tmp_path, monkeypatch):
    """One launch and one compilation serve worlds of 4, 3 and 2 ranks."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    package = str(tmp_path / "total.pt2")

    def body(rank):
        import torch._inductor

        torch._inductor.config.aot_inductor.precompile_headers = False
        torch._inductor.config.aot_inductor.compile_wrapper_opt_level = "O0"

        compiled = torch.compile(Total(), fullgraph=True)
        for size in range(4, max(rank, 1), -1):
            dist.init_process_group("symmem", rank=rank, world_size=size)
            if (rank, size) == (0, 4):
                exported = torch.export.export(Total(), (torch.ones(4096),))
                torch._inductor.aoti_compile_and_package(exported, package_path=package)
            dist.barrier()
            for function in (Total(), compiled, torch._inductor.aoti_load_package(package)):
                check(function, rank, size)
            symmem.testing.assert_all_freed()
            dist.destroy_process_group()
        return size

    assert run_ranks(body, 4, backend=None, timeout=500) == [2, 2, 3, 4]

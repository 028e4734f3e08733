"""Real training programs, which must not notice the change of backend."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import RankError, run_ranks
from tests.support import ROOT
from tests.support.ranks import die, torchrun


@pytest.mark.slow
@pytest.mark.every_torch
@pytest.mark.with_dynamo
def test_every_parallel_style_trains_to_gloos_losses():
    """With 2, 3 and 4 ranks, in one launch, since importing these parts of torch is slow."""

    def body(rank):
        from tests.torch.process_group import trainers

        styles = [trainers.ddp, trainers.fsdp, trainers.tensor_parallel, trainers.zero_bubble]
        losses = {}
        for size in (2, 3, 4):
            groups = [dist.new_group(range(size), backend=name) for name in ("symmem", "gloo")]
            for style in [*styles, *[trainers.hybrid_fsdp] * (size == 4)] * (rank < size):
                losses[style.__name__, size] = [style(group) for group in groups]
        symmem.testing.assert_all_freed()
        return losses

    results = run_ranks(body, 4, backend="symmem", timeout=500)
    assert len(results[0]) == 13
    for losses in results:
        for case, (ours, gloos) in losses.items():
            assert ours == pytest.approx(gloos, rel=1e-5), case
            assert ours[-1] < 0.9 * ours[0], case


@pytest.mark.every_torch
@pytest.mark.with_dynamo
def test_ddp_reports_a_killed_rank():
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if rank == 1:
            die()
        with pytest.raises(RuntimeError, match="rank 1 exited or was killed") as raised:
            loss.backward()
        return str(raised.value)

    with pytest.raises(RankError) as raised:
        run_ranks(body, 2, backend="symmem")
    assert list(raised.value.failures) == [1], raised.value
    assert "all_reduce(24 bytes" in raised.value.results[0]


@pytest.mark.slow
def test_the_example_learns():
    found_here = {"PYTHONPATH": str(Path(symmem.__file__).parents[1])}
    lines = torchrun(2, ROOT / "examples" / "train.py", env=found_here).splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert len(losses) == 6
    assert losses[-1] < losses[0] / 5
    assert lines[-1] == "all symmetric memory was freed"


@pytest.mark.slow
def test_the_example_goes_on_after_losing_a_rank():
    found_here = {"PYTHONPATH": str(Path(symmem.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "examples" / "lose_a_rank.py"]
    printed = subprocess.check_output(command, env=os.environ | found_here, text=True, timeout=200)
    first, loss, *_, last, seen, freed = printed.splitlines()
    assert first.startswith("step 10 on 3 ranks")
    assert loss == "lost rank 0 after step 15"
    assert last.startswith("step 40 on 2 ranks")
    assert float(last.split()[-1]) < float(first.split()[-1]) / 10
    assert seen == "the survivors have seen [1280, 1280] samples"
    assert freed == "all symmetric memory was freed"

import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import RankError, _ranks, run_ranks
from tests.support.ranks import die, eventually


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_results_come_in_rank_order_from_real_processes(monkeypatch, capfd):
    for name, text in {"RANK": "7", "WORLD_SIZE": "9", "MASTER_PORT": "1", "MINE": "x"}.items():
        monkeypatch.setenv(name, text)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "outer")

    def body(rank, base):
        total = torch.tensor(base + rank)
        dist.all_reduce(total)
        print(f"hello from {rank}")
        return os.getpid(), (
            rank,
            total.item(),
            os.environ["MINE"],
            dist.is_torchelastic_launched(),
        )

    pids, results = zip(*run_ranks(body, 3, 10), strict=True)
    assert results == tuple((rank, 33, "x", False) for rank in range(3))
    assert len({os.getpid(), *pids}) == 4
    assert not any(map(running, pids))
    assert "hello from 2" in capfd.readouterr().out


def test_every_kind_of_failure_is_reported(monkeypatch):
    monkeypatch.setattr(_ranks, "_GRACE_SECONDS", 1.5)

    def body(rank):
        dist.barrier()
        if rank == 0:
            return "fine"
        if rank == 1:
            raise KeyError("planted")
        if rank == 2:
            die()
        if rank == 3:
            os._exit(3)
        return time.sleep(100)

    with pytest.raises(RankError, match="4 of 5 ranks failed") as caught:
        run_ranks(body, 5)
    failures = caught.value.failures
    assert caught.value.results == {0: "fine"}
    assert 'raise KeyError("planted")' in failures[1]
    assert (failures[2], failures[3]) == ("was killed by SIGKILL", "exited with status 3")
    assert "still running" in failures[4]


def test_a_timeout_shows_the_stack_and_leaves_no_process(tmp_path):
    def stuck(rank):
        (tmp_path / "pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '100']).pid}")
        time.sleep(100)

    run_ranks(abs, 1)  # So that the deadline is not spent on starting the server.
    with pytest.raises(RankError, match=r"(?s)did not finish within 2 s.*in stuck"):
        run_ranks(stuck, 1, timeout=2)
    eventually(lambda: not any(map(running, (tmp_path / "pids").read_text().split())))


def test_ranks_do_not_import_torch_again():
    assert (
        len(set(run_ranks(lambda rank: id(torch._C), 2) + run_ranks(lambda rank: id(torch._C), 1)))
        == 1
    )


def test_a_function_may_mention_both_torch_and_symmem_ops():
    assert run_ranks(
        lambda rank: int(symmem.ops.all_reduce(symmem.full((), 1, dtype=torch.int8))), 2
    ) == [2, 2]


def test_bad_arguments():
    with pytest.raises(symmem.InvalidArgumentError, match="world_size"):
        run_ranks(abs, 0)
    with pytest.raises(TypeError, match="picklable"):
        run_ranks(abs, 1, (each for each in ()))
    with pytest.raises(RankError, match="pickle"):
        run_ranks(lambda rank: (each for each in ()), 1)
    with pytest.raises(RankError, match=r"(?i)nonesuch"):
        run_ranks(abs, 1, backend="nonesuch")


def test_ranks_take_over_the_callers_race_check_even_in_a_group_of_their_own():
    def race(rank):
        dist.init_process_group("gloo")
        tensor = symmem.zeros(1)
        symmem.rendezvous(tensor).get_buffer(0, (1,), tensor.dtype).add_(1)

    with symmem.testing.assert_no_races(ignore=["test_run_ranks.py"]):
        run_ranks(race, 2, backend=None)
    with symmem.testing.assert_no_races(), pytest.raises(RankError, match="RaceError: 1 race"):
        run_ranks(race, 2, backend=None)

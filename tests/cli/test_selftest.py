"""`symmem selftest`, on CPU ranks and over the double. Each of its checks meets a planted fault."""

import json
import sys
import threading
import types

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem._base import cuda
from symmem._cli import main
from symmem._cli.selftest import memory, runner, targets
from symmem._runtime.context import context
from symmem.testing import RankError, run_ranks
from tests.backends.nvshmem import rig
from tests.support.ranks import die, pretend_host, torchrun

KERNELS = "symmem._cli.selftest.kernels"
SMALL_STEPS = {"NVSHMEM_CUMEM_GRANULARITY": 8 << 20}


class OnTheDouble(targets.Cuda):
    """Only what torch would do for a GPU is replaced."""

    plain_device = torch.device("cpu")
    visible_bytes = 4 << 20

    def _select(self):
        self.device = torch.device("cuda", cuda.current_device())
        dist.is_nccl_available = lambda: False

    def memory_in_use(self):
        return -rig.call("double_free_memory")

    def synchronize(self):
        if rig.call("double_synchronize"):
            raise RuntimeError("CUDA error: unspecified launch failure")

    def record(self, step, tensor):
        # torch's own operators run at once here, so the graph has only symmem's.
        replay = rig.capture(lambda: step(types.SimpleNamespace(mul_=lambda factor: tensor)))
        return lambda: (tensor.mul_(2), replay())


def restate_the_kernel(shift=0):
    """The double cannot run machine code."""

    def pass_on(inbox, outbox, count):
        handle = symmem.rendezvous(inbox)
        ops.put(outbox[shift:count], handle, (handle.rank + 1) % handle.world_size)
        handle.barrier()

    sys.modules[KERNELS] = types.SimpleNamespace(pass_on={(1,): pass_on})


def selftest(device, tmp_path, prepare=lambda rank: None, ranks=2, only=None, **environment):
    """The ranks' exit statuses, and the report's checks by name."""
    file = tmp_path / "report.json"

    def body(rank):
        if device == "cuda":
            dist.monitored_barrier()  # A rank that is still connecting would lose this peer.
            dist.destroy_process_group()
            targets.Cuda = OnTheDouble
            restate_the_kernel()
        if only:
            runner.CHECKS = {name: runner.CHECKS[name] for name in ("start", *only)}
        prepare(rank)
        status = main(["selftest", f"--device={device}", f"--json={file}", "--max-size=64K"])
        context.nvshmem.unended = None  # Or run_ranks would raise a kernel's fault, not return.
        return status

    if device == "cuda":
        statuses = rig.run(body, ranks, **SMALL_STEPS, **environment)
    else:
        statuses = run_ranks(body, ranks, backend=None, timeout=120)
    report = json.loads(file.read_text())
    assert report["passed"] == (statuses == [0] * ranks)
    return statuses, {check["name"]: check for check in report["checks"]}


@pytest.mark.every_torch
def test_cpu_ranks_pass_under_torchrun(tmp_path):
    file = tmp_path / "a report.json"
    arguments = ["--device", "CPU", "--max-size", "100 kB", "--json", file]
    output = torchrun(2, "-m", "symmem", "selftest", *arguments)
    assert "symmem selftest: 2 ranks on 1 host, cpu" in output
    assert "[10/11] a Triton kernel                 passed" in output
    assert output.endswith("All 11 checks passed on all ranks.\n")

    report = json.loads(file.read_text())
    assert (report["passed"], report["peer"], len(report["timings"])) == (True, "Gloo", 5 * 3)
    assert [(each["torch"], each["symmem"]) for each in report["ranks"]] == [
        (torch.__version__, symmem.__version__)
    ] * 2
    for timing in report["timings"]:
        share = 1 if timing["collective"] in ("all_reduce", "broadcast") else 1 / 2
        for who in ("", "peer_"):
            moved = timing[f"{who}bus_gb_per_s"] * timing[f"{who}microseconds"] * 1e3
            assert moved == pytest.approx(share * timing["nbytes"])


@pytest.mark.parametrize(
    ("ranks", "machine"),
    [
        (1, {}),
        (3, {}),
        (2, {"DOUBLE_ONE_CARD": 1, "DOUBLE_MULTICAST": 1}),
        pytest.param(2, {"DOUBLE_RANKS_PER_HOST": 1}, marks=pytest.mark.slow),
    ],
)
def test_the_double_passes(ranks, machine, tmp_path, request):
    if "DOUBLE_RANKS_PER_HOST" in machine:
        machine = machine | request.getfixturevalue("linked_kernels")
    statuses, checks = selftest("cuda", tmp_path, ranks=ranks, **machine)
    assert statuses == [0] * ranks, checks
    assert [check["status"] for check in checks.values()] == ["passed"] * 11


def test_on_the_cpu_each_host_is_proved_by_itself_and_all_get_one_verdict(tmp_path):
    def prepare(rank):
        pretend_host(rank // 2)
        if rank == 3:
            spoil("all_reduce")

    statuses, checks = selftest("cpu", tmp_path, prepare, ranks=4, only=["reductions"])
    assert statuses == [1] * 4
    assert {tuple(ranks) for ranks in checks["reductions"]["problems"].values()} == {(3,)}


def spoil(name):
    """The call's first argument ends up with one wrong element."""
    right = getattr(ops, name)

    def wrong(first, *others):
        result = right(first, *others)
        first.view(-1)[-1:].add_(1)
        return result

    setattr(ops, name, wrong)


@pytest.mark.with_dynamo
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_check_catches_a_fault_and_the_others_still_run(device, tmp_path, capfd):
    def plant(rank):
        add = ops.atomic_fetch_add
        kept, filled = [], memory.full

        def leaking(*arguments, **options):
            kept.append(filled(*arguments, **options))
            return kept[-1]

        def freeing(trial):
            memory.full = leaking
            memory.freeing(trial)
            memory.full = filled
            kept.clear()

        runner.CHECKS["freeing in differing orders"] = freeing
        symmem.MemPool.empty_cache = lambda pool: None
        memory.finalize = lambda: kept.append(symmem.zeros(1 << 20, device=device))
        targets.Cpu.record = OnTheDouble.record = lambda *_: lambda: None
        restate_the_kernel(shift=1)
        if rank == 1:
            for name in ("all_reduce", "all_to_all_v", "get"):
                spoil(name)
            memory.get = ops.get
            ops.atomic_fetch_add = lambda word, value, peer: add(word, value - 1, peer)

    statuses, checks = selftest(device, tmp_path, plant)
    assert statuses == [1, 1]
    findings = {
        "start": "rank 0's tensor: 1 of 64 elements are wrong; element 63 is 2, not 1",
        "freeing in differing orders": "more in use",
        "a pool's reuse": "empty_cache() left blocks cached",
        "collectives": "all_reduce of 64.0 KiB, against Gloo: 1 of 16,384 elements are wrong",
        "reductions": "'max' of bfloat16",
        "all_to_all_v": "all_to_all_v's rows",
        "copies and signals": "get of what was put",
        "atomics": "atomic_fetch_add",
        "a graph's replays": "replay 1",
        "a Triton kernel": "the kernel's put",
        "finalize": "finalize() should have returned at least 4.0 MiB",
    }
    assert list(findings) == list(runner.CHECKS)
    for name, finding in findings.items():
        assert checks[name]["status"] == "FAILED", name
        assert finding in "\n".join(checks[name]["problems"]), checks[name]
    output = capfd.readouterr().out
    assert f"rank 1: {findings['start']}" in output
    assert output.endswith("The selftest FAILED: 11 failed.\n")


def test_a_leak_inside_nvshmem_is_caught_though_symmems_counts_are_clean(tmp_path):
    name = "freeing in differing orders"
    statuses, checks = selftest("cuda", tmp_path, only=[name], DOUBLE_FREE_LEAKS=1)
    assert statuses == [1, 1]
    (problem,) = checks[name]["problems"]
    assert "all tensors were dropped, but the driver counts" in problem


def test_the_report_says_why_a_kernel_stopped_the_device(tmp_path):
    def plant(rank):
        def check(trial):
            handle = symmem.rendezvous(tensor := trial.symmetric(torch.zeros(1)))
            with rig.stalled():
                handle.wait_signal(trial.left, timeout_ms=1)
            trial.barrier()
            del tensor

        runner.CHECKS["atomics"] = check

    statuses, checks = selftest("cuda", tmp_path, plant, only=["atomics", "finalize"])
    assert statuses == [1, 1]
    assert [check["status"] for check in checks.values()] == ["passed", "FAILED", "not run"]
    for problem in checks["atomics"]["problems"]:
        assert "PeerTimeoutError: wait_signal(channel 0) at" in problem


def test_a_check_that_cannot_run_is_no_pass(tmp_path):
    def without_triton(rank):
        sys.modules["triton"] = None

    statuses, checks = selftest(
        "cpu", tmp_path, without_triton, only=["a Triton kernel", "finalize"]
    )
    assert statuses == [1, 1]
    assert [check["status"] for check in checks.values()] == ["passed", "not run", "passed"]
    assert checks["a Triton kernel"]["problems"] == {
        "it needs triton: pip install 'symmem[triton]'": [0, 1]
    }


@pytest.mark.parametrize("mishap", ["raises", "dies", "hangs"])
def test_a_rank_that_breaks_down_ends_the_test_and_leaves_a_report(mishap, tmp_path):
    def prepare(rank):
        def check(trial):
            mishaps = {"raises": lambda: 1 / 0, "dies": die, "hangs": threading.Event().wait}
            if rank == 1:
                mishaps[mishap]()

        def hurried(job, trial, outcome, run=runner._run):
            job.timeout = job.timeout / (1 if outcome.name == "start" else 60)
            return run(job, trial, outcome)

        runner.CHECKS["atomics"], runner._run = check, hurried
        if mishap == "hangs":
            del runner.CHECKS["start"]
            runner._TIMEOUTS_UNTIL_STUCK, runner._SECONDS_TO_COMPILE = 0, 1 if rank else 60

    try:
        statuses, _ = selftest("cpu", tmp_path, prepare, only=["atomics", "finalize"])
    except RankError as error:
        statuses = [error.results.get(0), error.failures[1].splitlines()[0]]
    ending = {"raises": 1, "dies": "was killed by SIGKILL", "hangs": "exited with status 1"}[mishap]
    assert statuses == [1, ending]
    *_, broken, last = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert (broken["status"], last["status"]) == ("FAILED", "not run")
    finding = "ZeroDivisionError" if mishap == "raises" else "not all ranks finished"
    assert finding in "".join(broken["problems"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_mistakes_stop_all_ranks_at_once(tmp_path, capfd):
    for arguments, complaint in [
        (["--device=cuda"], 'cannot begin on rank 0: device "cuda" cannot be used'),
        ([f"--json={tmp_path}"], "Is a directory"),
        (["--max-size=1"], "--max-size is 1; expected at least 4.0 KiB"),
        (["--timeout=soon"], "--timeout is 'soon'"),
    ]:
        statuses = run_ranks(
            lambda _, given: main(["selftest", *given]), 2, arguments, backend=None
        )
        assert statuses == [1, 1]
        assert capfd.readouterr().err.count(complaint) == 2


def test_a_rank_without_a_job_is_told_how_to_start(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert main(["selftest", "--device=cpu"]) == 1
    assert "WORLD_SIZE expected, but not set. Start it with torchrun" in capsys.readouterr().err


@pytest.mark.slow
def test_its_kernel_compiles_for_a_gpu_and_a_launch_that_does_nothing_is_caught(
    tmp_path, device_library
):
    def with_tritons_compiler(rank):
        from tests.kernels.test_on_the_double import use_the_double_as_tritons_driver

        del sys.modules[KERNELS]
        use_the_double_as_tritons_driver()

    name = "a Triton kernel"
    _, checks = selftest("cuda", tmp_path, with_tritons_compiler, 1, [name], **device_library)
    (problem,) = checks[name]["problems"]
    assert problem.startswith("the kernel's put, against Gloo: 5,001 of 5,001 elements are wrong")

"""The plugin checks the ranks that a test starts itself."""

import os
import subprocess
import sys

import pytest

from _symmem_launch.supervisor import Supervisor
from tests.plugin.test_plugin import problems

pytest_plugins = ["pytester"]

RACE, LEAK = "RaceError: 1 race in symmetric memory", "LeakError: 1 symmetric allocation still"

WORK = """
    import gc, os, signal
    import torch, torch.distributed as dist, symmem
    from torch.distributed import destroy_process_group, init_process_group

    symmem._runtime.settling.SECONDS = 0
    gc.freeze()  # Or each leak report takes a second.
    KEPT = []

    def exchange(faults=""):
        tensor = symmem.zeros(8)
        handle = symmem.rendezvous(tensor)
        tensor.fill_(1)
        if "race" not in faults:
            dist.barrier()
        handle.get_buffer(0, (8,), tensor.dtype).sum()
        if "leak" in faults:
            KEPT.append(tensor)
        dist.barrier()
        return tensor

    def work(rank, store, faults="", size=2):
        init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
        in_scope = exchange(faults)
        if "killed" in faults and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if "raises" in faults:
            try:
                assert rank == 1
                dist.barrier()
            finally:
                destroy_process_group()
        if "stays" not in faults:
            destroy_process_group()
        if "drops" in faults:
            del in_scope
        if "_exit" in faults:
            os._exit(0)
"""

FORKS = """
    import multiprocessing, pytest, symmem, torch.distributed as dist
    from work import exchange, work

    def launch(method, tmp_path, faults):
        context = multiprocessing.get_context(method)
        context.set_forkserver_preload(["work"])
        ranks = [context.Process(target=work, args=(r, tmp_path / "s", faults)) for r in range(2)]
        for step in ("start", "join"):
            for rank in ranks:
                getattr(rank, step)()

    @pytest.mark.parametrize("faults", [
        "", "race", "leak", "stays", "stays race leak", "killed", "raises",
        "_exit", "_exit drops", "_exit drops stays race",
    ])
    def test_fork(tmp_path, faults):
        launch("fork", tmp_path, faults)

    @pytest.mark.symmem_allow_races
    @pytest.mark.symmem_allow_leaks
    def test_allowed(tmp_path):
        launch("forkserver", tmp_path, "race leak")

    def test_older_fork_server(tmp_path):
        launch("forkserver", tmp_path, "race leak")

    @pytest.mark.symmem_limit(31)
    def test_limit(tmp_path):
        launch("fork", tmp_path, "")

    @pytest.mark.parametrize("faults", ["", "leak"])
    def test_pool(tmp_path, faults):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.starmap(work, [(rank, tmp_path / "s", faults) for rank in range(2)], 1)

    def miss_sigterm(rank, store):
        import signal, threading
        work(rank, store, "leak")
        threading.Timer(0.1, signal.raise_signal, [signal.SIGTERM]).start()  # On that thread.
        threading.Event().wait(60)

    def test_a_signal_that_does_not_wake_the_main_thread(tmp_path):
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=miss_sigterm, args=(r, tmp_path / "s")) for r in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(30)
        assert [rank.exitcode for rank in ranks] == [-15, -15]

    @pytest.fixture(scope="module")
    def pool():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            yield pool

    @pytest.mark.parametrize("faults", ["leak", ""])
    def test_lasting_pool(pool, tmp_path, faults):
        pool.starmap(work, [(rank, tmp_path / "s", faults) for rank in range(2)], 1)

    @pytest.mark.symmem_ranks(2, backend=None)
    def test_own_group(tmp_path):
        import os
        work(int(os.environ["RANK"]), tmp_path / "s", "race")

    def test_run_ranks():
        symmem.testing.run_ranks(lambda rank: exchange("leak").sum(), 2)

    def join(rank, store):
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)

    def test_never_ends(pool, tmp_path):
        pool.starmap(join, [(rank, tmp_path / "s") for rank in range(2)], 1)
"""

TORCHS = """
    import pytest
    from torch.testing._internal import common_distributed
    from work import exchange

    class TestContinuous(common_distributed.MultiProcContinuousTest):
        world_size = 2
        backend_str = classmethod(lambda cls: "gloo")

        def test_a_unmarked(self):
            exchange("race leak")

        @pytest.mark.symmem_no_races
        def test_b_races(self):
            exchange("race leak")

        @pytest.mark.symmem_no_races
        def test_c_skips(self):
            raise SystemExit(common_distributed.TEST_SKIPS["generic"].exit_code)

        @pytest.mark.symmem_no_leaks
        def test_d_leaks(self):
            exchange("race leak")

        @pytest.mark.symmem_no_races
        @pytest.mark.symmem_no_leaks
        def test_e_clean(self):
            self.buffer = exchange()
"""

LAUNCHERS = """
    import torch.distributed as dist, torch.multiprocessing as mp
    from torch.testing._internal.common_distributed import MultiProcessTestCase
    from tests.support.ranks import torchrun
    from work import exchange, work

    class TestProcesses(MultiProcessTestCase):
        world_size = 2

        def setUp(self):
            super().setUp()
            self._spawn_processes()

        def test_faulty(self):
            work(self.rank, self.file_name, "race leak")

        def test_clean(self):
            store = dist.FileStore(self.file_name, 2)
            dist.init_process_group("gloo", rank=self.rank, world_size=2, store=store)
            self.buffer = exchange()

    def test_spawn(tmp_path):
        mp.spawn(work, (tmp_path / "s", "race leak"), nprocs=2)

    def test_torchrun():
        torchrun(2, "script.py", "race leak")
"""

SCRIPT = """
    import sys, torch.distributed as dist
    dist.init_process_group("gloo", **eval(sys.argv[2]) if sys.argv[2:] else {})
    import symmem, work
    HISTORY = []
    def step():
        HISTORY.append(symmem.empty(3))
    buffers = [symmem.empty(1), symmem.empty(2)]
    tensor = work.exchange(sys.argv[1])
    if "history" in sys.argv[1]:
        step()
    dist.destroy_process_group()
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pytester.makepyfile(work=WORK, script=SCRIPT)

    def run(source, *options):
        pytester.makepyfile(test_inner=source)
        result = pytester.runpytest_subprocess("--junitxml=junit.xml", *options, timeout=600)
        found = problems(pytester.path / "junit.xml")
        return result, {name: "\n".join(texts) for name, texts in found.items()}

    return run


def assert_reports(found, expected):
    assert found.keys() == expected.keys(), found
    for name, words in expected.items():
        assert all(word in found[name] for word in words), found[name]
        assert all(word in words or word not in found[name] for word in (RACE, LEAK)), found[name]


def test_however_a_rank_ends(run):
    result, found = run(FORKS, "--symmem-check-races", "--symmem-check-leaks")
    expected = {
        "test_fork[race]": [RACE, "--- rank 0, rank 1 ---", "work.py:12", "work.py:15"],
        "test_fork[leak]": [LEAK, "held by global KEPT[0] of module work"],
        "test_fork[stays race leak]": [RACE, LEAK],
        "test_fork[killed]": ["--- rank 1 ---\nnot checked: it was killed"],
        "test_fork[raises]": ["not checked", "destroyed during an exception"],
        "test_fork[_exit]": ["not checked: it called os._exit before its function returned", LEAK],
        "test_fork[_exit drops stays race]": [RACE],
        "test_older_fork_server": [RACE, LEAK],
        "test_limit": ["the limit is 31 B, but the test held"],
        "test_pool[leak]": [LEAK],
        "test_a_signal_that_does_not_wake_the_main_thread": [LEAK],
        "test_lasting_pool[leak]": [LEAK],
        "test_own_group": [RACE],
        "test_run_ranks": [LEAK],
        "test_never_ends": ["not checked: it was killed"],
    }
    assert_reports(found, expected)
    result.assert_outcomes(failed=13, passed=8, errors=2)


@pytest.mark.every_torch
def test_each_continuous_test_has_its_own_markers_and_reports(run):
    result, found = run(TORCHS)
    assert_reports(found, {"test_b_races": [RACE], "test_d_leaks": [LEAK]})
    result.assert_outcomes(failed=2, passed=2, skipped=1)


@pytest.mark.slow
def test_torchs_launchers_under_xdist(run):
    result, found = run(LAUNCHERS, "-n1", "--symmem-check-races", "--symmem-check-leaks")
    assert_reports(
        found, dict.fromkeys(["test_faulty", "test_spawn", "test_torchrun"], (RACE, LEAK))
    )
    result.assert_outcomes(failed=3, passed=1)


def test_a_script_with_an_environment_of_its_own_and_ignored_races(run, pytester):
    pytester.makeini("[pytest]\nsymmem_ignore_races = other.py work.py:12")
    source = """
        import os, subprocess, sys, pytest, symmem
        from test_forks import launch
        from work import exchange

        def test_script():
            world = "dict(store=dist.HashStore(), rank=0, world_size=1)"
            own = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
            own["PYTHONPATH"] = own["PYTHONPATH"].replace("/hook", "/elsewhere")
            subprocess.run([sys.executable, "script.py", "history", world], env=own, check=True)

        def test_forks(tmp_path):
            launch("fork", tmp_path, "race")

        @pytest.mark.symmem_ranks(2)
        def test_marked():
            exchange("race")

        def test_run_ranks():
            symmem.testing.run_ranks(lambda rank: exchange("race").sum(), 2)
    """
    pytester.makepyfile(test_forks=FORKS)
    options = "--symmem-check-races", "--symmem-check-leaks", "--symmem-ignore-race=a.py:1"
    result, found = run(source, "test_inner.py", *options)
    assert_reports(found, {"test_script": [LEAK, "float32[3]", "held by global HISTORY[0]"]})
    result.stdout.fnmatch_lines(["symmem: ignored 3 races"])


def test_markers_alone_reach_older_servers_and_pools_or_say_that_they_did_not(run, pytester):
    source = """
        import multiprocessing, multiprocessing.forkserver, pytest
        from test_forks import launch
        from work import exchange, work

        multiprocessing.set_forkserver_preload(["work"])
        multiprocessing.forkserver.ensure_running()
        OLD = multiprocessing.get_context("fork").Pool(2)

        @pytest.fixture(scope="module")
        def pool():
            with multiprocessing.get_context("fork").Pool(2) as pool:
                yield pool

        def test_unmarked(pool):
            pass

        @pytest.mark.symmem_no_races
        class TestMarked:
            def test_pool(self, pool, tmp_path):
                pool.starmap(work, [(rank, tmp_path / "s", "race") for rank in range(2)], 1)

            def test_server(self, tmp_path):
                launch("forkserver", tmp_path, "race")

            def test_clean(self, tmp_path):
                launch("forkserver", tmp_path, "")

            def test_old_pool(self, tmp_path):
                OLD.starmap(work, [(rank, tmp_path / "s", "race") for rank in range(2)], 1)

            def test_idle(self):
                OLD.terminate()

            def test_own_memory(self):
                __import__("symmem").empty(1)
    """
    pytester.makepyfile(test_forks=FORKS)
    result, found = run(source, "test_inner.py")
    expected = {
        "test_pool": [RACE],
        "test_server": [RACE],
        "test_old_pool": ["no rank was reached"],
    }
    assert_reports(found, expected)
    result.stdout.fnmatch_lines(["symmem: nothing was checked in 1 marked test,*::test_idle"])


@pytest.mark.parametrize(
    "typed",
    [
        "a.py, b.py:3",
        '["a.py", "b.py:3"]',
        "\n  a.py  # but not kernel.py\n  b.py:3 ; TODO: mend",
    ],
)
def test_a_list_of_sites_as_people_type_it(pytester, typed):
    pytester.makeini(f"[pytest]\nsymmem_ignore_races = {typed}")
    config = pytester.parseconfigure("--symmem-ignore-race=c.py, d.py")
    assert config.option.symmem_ignore_races == ["a.py", "b.py:3", "c.py", "d.py"]


def test_a_malformed_site(pytester):
    result = pytester.runpytest("--symmem-ignore-race=work.py:twelve")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*--symmem-ignore-race*work.py:twelve*"])


def test_a_process_without_torch_imports_nothing_and_keeps_its_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    program = "import sys; print(sys.modules['sitecustomize'].MINE, sys.path, sorted(sys.modules))"
    finder = "import sys; print(type(sys.meta_path[0]).__name__)"
    before, usual = dict(os.environ), subprocess.check_output([sys.executable, "-c", program])
    supervisor = Supervisor()
    try:
        assert subprocess.check_output([sys.executable, "-c", program]) == usual
        assert subprocess.check_output([sys.executable, "-c", finder]) == b"TorchFinder\n"
    finally:
        supervisor.close()
    assert os.environ == before
    assert not supervisor.folder.exists()

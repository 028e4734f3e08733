"""``symmem emulate``, as the installed script runs it."""

import os
import pty
import signal
import subprocess
import sys
import textwrap

import pytest

from symmem._cli import main

SCRIPT = "import sys; from _symmem_launch.command import main; sys.exit(main())"
EMULATE = [sys.executable, "-c", SCRIPT, "emulate"]

RING = """
    import gc, multiprocessing, os, sys
    import torch, torch.distributed as dist, torch.distributed._symmetric_memory as symm_mem
    import triton, triton.language as tl

    KEPT = []

    @triton.jit
    def fill(pointer):
        tl.store(pointer + tl.arange(0, 8), 1.0)

    def exchange(faults):
        tensor = symm_mem.empty(8, device="cuda")
        handle = symm_mem.rendezvous(tensor, dist.group.WORLD)
        fill[(1,)](tensor)
        if "race" not in faults:
            handle.barrier()
        handle.get_buffer(0, (8,), tensor.dtype).sum()
        handle.barrier()
        if "leak" in faults:
            KEPT.append(tensor)
        return tensor

    def work(rank, store, faults):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
        in_scope = exchange(faults)
        dist.destroy_process_group()

    if __name__ == "__main__" and "RANK" in os.environ:
        work(int(os.environ["RANK"]), "env://", sys.argv[1])
    elif __name__ == "__main__":
        assert torch.cuda.device_count() == 2
        gc.freeze()  # Or a leak report takes a second.
        for faults in sys.argv[1:]:
            store = f"file://{os.getcwd()}/store-{faults}"
            torch.multiprocessing.start_processes(work, (store, faults), 2, start_method="fork")
"""

TESTS = """
    import pytest, torch
    from torch.testing._internal import common_distributed as tests
    from ring import exchange

    class TestRing(tests.MultiProcContinuousTest):
        world_size = 2
        backend_str = classmethod(lambda cls: "nccl")

        @tests.skip_if_lt_x_gpu(2)
        def test_races(self):
            torch.cuda.set_device(self.rank)
            exchange("race")

        @tests.skip_if_lt_x_gpu(8)
        def test_skips(self):
            pass
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ring.py").write_text(textwrap.dedent(RING))
    (tmp_path / "test_ring.py").write_text(textwrap.dedent(TESTS))


def emulate(*arguments):
    done = subprocess.run([*EMULATE, *arguments], capture_output=True, text=True, timeout=600)
    return done.returncode, done.stdout + done.stderr


def python(*arguments):
    return "--", sys.executable, *arguments


def summary(text):
    return f"symmem emulate: {text}\n"


def test_faults_are_reported_and_counted():
    pytest.importorskip("triton")
    options = "--gpus=2", "--races", "--leaks"
    status, output = emulate(*options, *python("ring.py", "clean", "race", "leak"))
    assert output.endswith(summary("6 ranks checked, 6 kernels run, 1 race, 2 leaks")), output
    assert "--- rank 0, rank 1 ---\nRaceError: 1 race in symmetric memory" in output
    assert "held by global KEPT[0]" in output
    assert status == 1


def test_a_program_passes_if_its_only_race_is_ignored():
    pytest.importorskip("triton")
    options = "--gpus=2", "--races", "--leaks", "--ignore-race=ring.py:10"
    expected = summary(
        "2 ranks checked, 2 kernels run, 0 races in symmetric memory (1 ignored), 0 leaks"
    )
    status, output = emulate(*options, *python("ring.py", "race"))
    assert (status, output.endswith(expected)) == (0, True), output


def test_symmem_may_be_what_imports_torch_and_a_check_needs_a_rank():
    program = """if True:
        import os, symmem, torch
        from torch._C._distributed_c10d import _SymmetricMemory
        assert torch.cuda.device_count() == 4
        assert _SymmetricMemory.has_multicast_support(torch.autograd.DeviceType.CUDA, 0)
        if os.fork() == 0:
            symmem.empty(1, device="cuda")
            symmem.finalize()
            os._exit(0)
        os.wait()
        import warnings
        warnings.simplefilter("ignore")
        torch.compile(abs, backend="eager")
    """
    status, output = emulate("--multicast", "--races", *python("-c", program))
    assert output.startswith(
        summary("no process called init_process_group, so nothing was checked")
        + summary(
            "torch.compile ran its functions uncompiled, so graph breaks went unchecked, except "
            "under fullgraph=True"
        )
    )
    assert status == 1


@pytest.mark.slow
def test_under_torchrun():
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=gpu", "--local-addr=127.0.0.1"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    status, output = emulate("--gpus=2", *python(*launcher, *meeting, "ring.py", "race"))
    unchecked = "races not checked (--races), leaks not checked (--leaks)"
    assert output.endswith(summary(f"2 ranks run, 2 kernels run, {unchecked}")), output
    assert status == 0


@pytest.mark.slow
def test_under_xdist_with_torchs_test_class():
    status, output = emulate("--races", "--leaks", *python("-m", "pytest", "-n1", "test_ring.py"))
    assert "1 passed, 1 skipped" in output
    assert output.endswith(summary("2 ranks checked, 2 kernels run, 1 race, 0 leaks")), output
    assert status == 1


def test_a_command_that_allocates_nothing_fails_and_nobody_imports_torch():
    program = "import os, sys; print(os.environ['TRITON_INTERPRET'], 'torch' in sys.modules)"
    command = [sys.executable, "-X", "importtime", *EMULATE[1:], *python("-c", program)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "1 False\n")
    assert "nothing allocated symmetric memory" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "give a command to run"),
        (["--races", "--"], 2, "give a command to run"),
        (["--gpus", "0", "--", "true"], 2, "'0' is not a number from 1 to 64"),
        (["--gpus", "two", "--", "true"], 2, "'two' is not a number"),
        (["--racs", "--", "true"], 2, "unrecognized arguments: --racs"),
        (["--", "no-such-program"], 127, "cannot run 'no-such-program': No such file"),
        (["--", "./ring.py"], 126, "cannot run './ring.py': Permission denied"),
        (["--", "sh", "-c", 'test "${CUDA_VISIBLE_DEVICES-0}" = "" && exit 7'], 7, "0 ranks run"),
        (["sh", "-c", "kill -KILL $$", "--races"], 137, "races not checked"),
    ],
)
def test_statuses_and_mistakes(arguments, status, words):
    found, output = emulate(*arguments)
    assert (found, words in output, "Traceback" in output) == (status, True, False), output


def test_mistakes_in_sites_and_the_way_through_symmems_own_parser(capsys):
    for site, words in [("a.py:x", "a.py:x"), ("a.py", "--ignore-race needs --races")]:
        with pytest.raises(SystemExit, match="2"):
            main(["emulate", "--ignore-race", site, "--", "true"])
        assert words in capsys.readouterr().err.splitlines()[-1]
    assert main(["emulate", "--", "sh", "-c", "exit 7"]) == 7


#: This exits with the number of signals that came, once they have stopped coming.
COUNTS_SIGNALS = """if True:
    import signal, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted := [int(sys.argv[1])])
    print(flush=True)
    count, _ = 1, signal.sigwait(wanted)
    while signal.sigtimedwait(wanted, 0.3):
        count += 1
    sys.exit(10 + count)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_is_passed_on(number):
    command = [*EMULATE, *python("-c", COUNTS_SIGNALS, str(int(number)))]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 11


def test_ctrl_c_comes_once():
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [*EMULATE, *python("-c", COUNTS_SIGNALS, "2")])
    with open(terminal, "r+b", buffering=0) as file:
        file.readline()
        file.write(b"\x03")
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 11

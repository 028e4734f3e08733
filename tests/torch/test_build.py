"""Compiling and caching the bridge. All but the last test use a stand-in for the compiler."""

import errno
import fcntl
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import BackendUnavailableError, _cli
from symmem._torch import build
from symmem.testing import RankError, run_ranks
from tests.support.ranks import die, eventually

from .bridge.support import ROOT, compiled_bridge, raises

WHOLE = b"first half, second half"


class StandIn:
    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "a cache; $(with) 'odd' text"
        self.hold = folder / "hold"

    def runs(self):
        log = self.folder / "runs"
        return len(log.read_text().split()) if log.exists() else 0

    def refuse(self, text):
        (self.folder / "refuse").write_text(text)

    def suffixes_in_cache(self):
        return sorted(path.suffix for path in self.cache.iterdir())


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    stand_in = StandIn(tmp_path)
    script = Path(__file__).with_name("stand_in_compiler.sh")
    monkeypatch.setenv("CXX", shlex.join(["sh", str(script)]))
    monkeypatch.setenv("STAND_IN", str(tmp_path))
    monkeypatch.setenv("SYMMEM_CACHE_DIR", str(stand_in.cache))
    yield stand_in
    stand_in.hold.unlink(missing_ok=True)


def test_it_is_compiled_once_with_one_line_of_progress(compiler, capsys):
    path = build.library(build.BRIDGE)
    assert path.parent == compiler.cache
    assert path.read_bytes().startswith(WHOLE)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"compiling the bridge for torch {torch.__version__}" in line
    assert build.library(build.BRIDGE) == path
    assert (compiler.runs(), capsys.readouterr().err) == (1, "")


def test_another_torch_or_other_sources_get_their_own(compiler, monkeypatch, tmp_path):
    paths = {build.library(build.BRIDGE)}
    moved = shutil.copytree(build.sources(), tmp_path / "sources")
    monkeypatch.setattr(build, "sources", lambda: moved)
    assert build.library(build.BRIDGE) in paths
    for file in ("capi/table.hpp", "torch/allocator.cpp", "torch/allocator/capture.hpp"):
        (moved / file).write_text("// Changed.")
        paths.add(build.library(build.BRIDGE))
    monkeypatch.setattr(torch.version, "git_version", "another")
    paths.add(build.library(build.BRIDGE))
    assert len(paths) == compiler.runs() == 5


def test_ranks_that_start_at_once_share_one_build(compiler):
    def start(rank):
        dist.barrier()
        if rank == 0:
            threading.Timer(0.3, compiler.hold.unlink).start()
        return build.library(build.BRIDGE).read_bytes()

    compiler.hold.touch()
    assert all(content.startswith(WHOLE) for content in run_ranks(start, 6))
    assert compiler.runs() == 1
    assert compiler.suffixes_in_cache() == [".lock", ".so"]


def test_a_waiting_rank_takes_over_from_one_that_is_killed(compiler):
    runs = compiler.folder / "runs"

    def start(rank):
        if rank == 0:
            threading.Thread(target=build.library, args=[build.BRIDGE], daemon=True).start()
            eventually(runs.exists)
            die()
        eventually(runs.exists)
        threading.Thread(
            target=lambda: (eventually(lambda: compiler.runs() == 2), compiler.hold.unlink())
        ).start()
        return build.library(build.BRIDGE).read_bytes()

    compiler.hold.touch()
    with pytest.raises(RankError) as failed:
        run_ranks(start, 2, backend=None)
    assert "SIGKILL" in failed.value.failures[0]
    assert failed.value.results[1].startswith(WHOLE)
    assert compiler.suffixes_in_cache() == [".lock", ".so"]


def test_ctrl_c_leaves_no_half_built_library(compiler):
    def start(rank):
        def interrupt():
            eventually(compiler.runs)
            os.kill(os.getpid(), signal.SIGINT)

        with raises(KeyboardInterrupt, ""):
            threading.Thread(target=interrupt).start()
            build.library(build.BRIDGE)

    compiler.hold.touch()
    run_ranks(start, 1, backend=None)
    assert compiler.suffixes_in_cache() == [".lock"]


def test_a_stalled_builder_does_not_stop_the_others(compiler, monkeypatch):
    path = build.library(build.BRIDGE)
    path.unlink()
    monkeypatch.setattr(build, "PATIENCE_SECONDS", 0.1)
    with path.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert build.library(build.BRIDGE).read_bytes().startswith(WHOLE)


def test_a_file_system_without_locks(compiler, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert build.library(build.BRIDGE).read_bytes().startswith(WHOLE)


@pytest.mark.parametrize("length", [0, 5, -1])
def test_a_truncated_library_is_built_again(compiler, length):
    path = build.library(build.BRIDGE)
    whole = path.read_bytes()
    path.write_bytes(whole[:length])
    assert build.library(build.BRIDGE).read_bytes() == whole


def test_a_job_tries_a_failing_build_once_and_the_next_job_tries_again(compiler):
    def start(rank):
        for _ in range(2):
            with raises(BackendUnavailableError, "(?s)out of luck.*symmem build-bridge"):
                symmem.install()
            with raises(BackendUnavailableError, "(?s)out of luck.*symmem build-bridge"):
                dist.new_group(backend="symmem")

    compiler.refuse(".cpp")
    run_ranks(start, 3)
    assert compiler.runs() == 2  # The bridge and the backend.
    compiler.refuse("nothing that it is given")
    (built,) = run_ranks(lambda rank: build.library(build.BRIDGE), 1, backend=None)
    assert built.read_bytes().startswith(WHOLE)


def test_a_mended_compiler_is_tried_again(compiler, monkeypatch, tmp_path):
    script = tmp_path / "compiler.sh"
    script.write_text("exit 1")
    working = os.environ["CXX"]
    monkeypatch.setenv("CXX", f"sh {script}")
    with pytest.raises(BackendUnavailableError, match="exit status 1"):
        build.library(build.BRIDGE)
    script.write_text(f'{working} "$@"')
    assert build.library(build.BRIDGE).read_bytes().startswith(WHOLE)


@pytest.mark.parametrize("source", ["allocator.cpp", "backend.cpp"])
def test_the_command_fails_if_either_library_does(compiler, capsys, source):
    compiler.refuse(source)
    assert _cli.main(["build-bridge"]) == 1
    printed = capsys.readouterr()
    assert (printed.out, "out of luck" in printed.err) == ("", True)


def test_the_doctor_says_where_each_library_will_come_from(compiler, monkeypatch, capsys):
    build.library(build.BRIDGE)
    _cli.main(["doctor"])
    assert re.search(r"ok +bridge +cached.*\n +ok +backend +sh .* will", capsys.readouterr().out)
    monkeypatch.setenv("CXX", "no-such-compiler")
    _cli.main(["doctor"])
    assert re.search(r"NO +backend .*CXX is 'no-such-compiler'", capsys.readouterr().out)


def test_a_failure_shows_the_command_and_its_output(compiler):
    compiler.refuse("allocator.cpp")
    with pytest.raises(BackendUnavailableError, match=r"(?s)\$ sh .*out of luck.*exit status 3"):
        build.library(build.BRIDGE)
    assert compiler.suffixes_in_cache() == [".lock"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"CXX": "no-such-compiler -O3"}, "CXX is 'no-such-compiler -O3', which is not a program"),
        ({"CXX": "'unclosed"}, "not a program"),
        ({"CXX": " ", "PATH": ""}, r"none of c\+\+, g\+\+ and clang\+\+ is on PATH"),
        ({"CXX": "true"}, "wrote no library"),
        ({"SYMMEM_CACHE_DIR": f"{__file__}/cache"}, "cannot write the bridge.*SYMMEM_CACHE_DIR"),
    ],
)
def test_what_is_missing_is_named(compiler, monkeypatch, settings, message):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BackendUnavailableError, match=message):
        build.library(build.BRIDGE)


def test_missing_python_headers_are_named(compiler, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    with pytest.raises(BackendUnavailableError, match="python3-dev"):
        build.library(build.BRIDGE)


def test_where_the_cache_is(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    for chosen, xdg, expected in [
        (" ~/mine ", "/xdg", "/home/user/mine"),
        ("", "/xdg", "/xdg/symmem"),
        ("", "relative", "/home/user/.cache/symmem"),
    ]:
        monkeypatch.setenv("SYMMEM_CACHE_DIR", chosen)
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert build.cache_folder() == Path(expected)


def test_the_command_fills_a_cache_that_then_needs_no_compiler_and_no_writing(
    compiler, monkeypatch, capsys, tmp_path
):
    for options in ([], [], ["--force"]):
        assert _cli.main(["build-bridge", "--cache-dir", str(tmp_path / "image"), *options]) == 0
    assert compiler.runs() == 4  # The bridge and the backend, twice.
    (path,) = map(Path, set(capsys.readouterr().out.splitlines()))
    for lock in path.parent.glob("*.lock"):
        lock.unlink()

    monkeypatch.setenv("CXX", "no-such-compiler")
    assert _cli.main(["build-bridge"]) == 1
    assert "needs a C++20 compiler" in capsys.readouterr().err
    monkeypatch.setenv("SYMMEM_CACHE_DIR", str(path.parent))
    assert build.library(build.BRIDGE) == path
    assert set(path.parent.iterdir()) == {path, build.library(build.BACKEND)}


def test_the_rest_of_symmem_works_when_the_bridge_does_not(compiler):
    def main(rank):
        with raises(BackendUnavailableError, "cannot load the bridge.*--force"):
            symmem.install()  # What the stand-in writes is no library.
        return symmem.ops.all_reduce(symmem.full((1,), 1.0)).item()

    assert run_ranks(main, 2) == [2, 2]


@pytest.mark.every_torch
def test_importing_does_not_load_it_and_exiting_with_live_handles_is_quiet():
    program = """if True:
        import sys, torch, torch.distributed as dist, symmem
        assert "symmem._torch.bridge.loader" not in sys.modules
        symmem.install()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        api = torch._C._distributed_c10d._SymmetricMemory
        kept = api.empty_strided_p2p((4,), (1,), torch.float32, torch.device("cpu"), "0")
        handle = api.rendezvous(kept)
        boxed = handle.boxed()
        print(symmem.num_active_allocations())
    """
    with compiled_bridge():
        done = subprocess.run(
            [sys.executable, "-W", "ignore", "-c", program],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=180,
        )
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")

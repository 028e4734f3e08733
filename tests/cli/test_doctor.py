"""Finding the libraries, and what `symmem doctor` says about them."""

import contextlib
import io
import os
import shutil
import sys

import pytest
import torch

import symmem
from symmem._backends.nvshmem import libraries, options
from symmem._cli import main
from symmem.testing import run_ranks
from tests.backends.nvshmem import rig


def doctor(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["doctor", *arguments])
    return status, output.getvalue()


@pytest.mark.every_torch
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_why():
    def body(rank):
        status, report = doctor()
        assert status == 0
        assert symmem.__version__ in report
        assert torch.__version__ in report
        assert 'HOST (device="cpu"): can run' in report
        assert 'NVSHMEM (device="cuda"): cannot run' in report
        assert ("finds no GPU" if torch.version.cuda else "built without CUDA") in report
        assert doctor("--require", "CUDA")[0] == 1
        os.environ["SYMMEM_TIMEOUT"] = "soon"
        status, report = doctor()
        assert status == 1
        assert "SYMMEM_TIMEOUT='soon'" in report

    run_ranks(body, 1, backend=None)


def test_with_a_gpu_it_names_each_part_and_starts_nothing():
    def body(rank):
        status, report = doctor("--require=cuda")
        assert (status, rig.log(), rig.call("double_resources")) == (0, [], 0)
        return report

    (report,) = rig.run(body, 1)
    assert f"3.4.5 at {rig.build()}/nvidia/nvshmem/lib/libnvshmem_host.so.3 (an installed" in report
    assert "CUDA 13.0; Double (sm_90, 4.0 GiB)" in report
    assert "compiled the kernel for sm_90" in report
    assert "NVSHMEM keeps up to 262.0 MiB for itself and its 64 teams" in report
    assert "An idle rank's is 512.0 MiB" in report


def test_the_search_goes_in_order_and_survives_broken_files(tmp_path):
    double = rig.build() / rig.DRIVER

    def put(folder, source):
        (tmp_path / folder).mkdir(parents=True)
        return shutil.copy(source, tmp_path / folder / libraries.NVSHMEM)

    def body(rank):
        sys.path[:] = [entry for entry in sys.path if not os.path.isdir(f"{entry}/nvidia")]
        libraries.already_loaded = lambda name: None
        libraries.from_system = lambda name: double
        assert libraries.find_nvshmem() == libraries.LibraryFile(double, "the system")

        os.environ["NVSHMEM_HOME"] = f" {tmp_path}/my home "
        path = put("my home/lib64", __file__)
        assert libraries.find_nvshmem() == libraries.LibraryFile(path, "NVSHMEM_HOME")
        assert f"cannot load {path}" in doctor()[1]

        sys.path.append(str(tmp_path))
        path = put("nvidia/nvshmem/lib", libraries.file_of("libm.so.6", "cos", 0))
        assert libraries.find_nvshmem() == libraries.LibraryFile(path, "an installed wheel")
        assert "too old: it has no nvshmemx_" in doctor()[1]

    run_ranks(body, 1, backend=None)


@pytest.mark.parametrize(
    ("text", "size"), [("4194304", 4 << 20), ("64m", 64 << 20), ("1.5G", 3 << 29), ("2GB", 2 << 30)]
)
def test_nvshmems_sizes_are_read_as_it_reads_them(monkeypatch, text, size):
    monkeypatch.setenv("NVSHMEM_CUMEM_GRANULARITY", text)
    assert options.Options.from_environment((3, 4, 5), heap_can_grow=True).granule == size

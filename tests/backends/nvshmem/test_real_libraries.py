"""Against NVIDIA's own headers, NVSHMEM and NVRTC. No driver is needed."""

import ctypes
import importlib.util
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._backends.nvshmem import kernel, libraries
from symmem._base import cuda
from symmem.testing import run_ranks
from tests.support.ranks import torchrun

from . import machine_code, rig

ABI = rig.ROOT / "csrc" / "nvshmem" / "abi.hpp"
COMPILER = os.environ.get("CXX", "g++")
CAPABILITIES = [80, 90, 100]

needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="needs a torch built for CUDA")


def check_abi(wheels, header):
    includes = [f"-isystem{folder}" for folder in wheels.glob("nvidia/*/include")]
    command = [COMPILER, "-std=c++20", "-fsyntax-only", f'-DABI_HEADER="{header}"', *includes]
    source = Path(__file__).with_name("abi_check.cpp")
    return subprocess.run([*command, source], capture_output=True, text=True)


def test_declarations_match_the_headers(wheels):
    compiled = check_abi(wheels, ABI)
    assert compiled.returncode == 0, compiled.stderr


def test_wrong_declarations_are_caught(wheels, tmp_path):
    planted = ABI.read_text().replace("TeamConfig*, long", "TeamConfig*, int")
    planted = planted.replace(
        "cuDeviceTotalMem_v2, int(std::size_t*", "cuDeviceTotalMem_v2, int(int*"
    )
    (tmp_path / "abi.hpp").write_text(planted)
    failed = re.findall(r"assertion failed: (\w+)", check_abi(wheels, tmp_path / "abi.hpp").stderr)
    assert set(failed) == {"cuDeviceTotalMem_v2", "nvshmemx_team_init"}


def check_driver_symbols(include):
    """An unversioned name that cuda.h redirects is still exported, with an older signature."""
    symbols = re.findall(r"X\(\w+, (cu\w+),", ABI.read_text())
    # CUDA 13 redirects this to a later form, and still exports the one that all drivers have.
    symbols.remove("cuStreamGetCaptureInfo_v2")
    assert "CUDAAPI cuStreamGetCaptureInfo_v2(" in (include / "cuda.h").read_text()
    names = " ".join(re.sub(r"_v\d$", "", symbol) for symbol in symbols)
    command = [COMPILER, "-E", "-P", "-xc++", f"-I{include}", "-"]
    expanded = subprocess.check_output(command, input=f"#include <cuda.h>\n{names}", text=True)
    assert len(symbols) > 30
    assert expanded.split()[-len(symbols) :] == symbols


def test_driver_symbols_are_those_of_cuda_12(wheels):
    check_driver_symbols(next(wheels.glob("nvidia/*/include/cuda.h")).parent)


@pytest.mark.every_torch
@needs_cuda_torch
def test_driver_symbols_are_those_of_torchs_cuda():
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    check_driver_symbols(next(Path(folders[0]).glob("*/include/cuda.h")).parent)


def use_only(wheels):
    libraries.already_loaded = lambda name: None
    sys.path.insert(0, str(wheels))


def test_the_library_has_every_export_and_a_mismatch_says_how_to_mend_it(wheels):
    def body(rank):
        use_only(wheels)
        cuda.cuda_major = lambda: 13
        with pytest.raises(
            symmem.BackendUnavailableError,
            match=r"for CUDA 12, but torch is for CUDA 13.*uninstall -y nvidia-nvshmem-cu12.*cu13",
        ):
            libraries.load_nvshmem()
        cuda.cuda_major = lambda: 12
        loaded = libraries.load_nvshmem()  # Fails unless it finds every symbol.
        assert loaded.found.path.is_relative_to(wheels)
        assert loaded.native.version >= libraries.OLDEST_NVSHMEM
        assert loaded.native.status == 0

    run_ranks(body, 1, backend=None)


@pytest.mark.every_torch
@needs_cuda_torch
def test_the_copy_that_torch_loaded_comes_first(wheels):
    def body(rank):
        sys.path.insert(0, str(wheels))
        os.environ["NVSHMEM_HOME"] = str(wheels / "nvidia" / "nvshmem")
        loaded = libraries.load_nvshmem()
        assert "already loaded" in loaded.found.origin
        assert libraries.built_for(loaded.found.path) == cuda.cuda_major()
        maps = Path("/proc/self/maps").read_text()
        assert len(set(re.findall(r"\S+/libnvshmem_host\S+", maps))) == 1

    run_ranks(body, 1, backend=None)


def check_kernel(nvrtc, capability):
    """Compiles it as the product does, and reads what the compiler made."""
    seen = {}
    call = kernel._Compiler._call

    def spy(compiler, name, *arguments):
        if name == "CompileProgram":
            program, _, options = arguments
            options = [*options, b"--ptxas-options=-v"]
            options += [b"--no-cache"] * nvrtc.name.endswith(".13")  # Or ptxas would say nothing.
            call(compiler, name, program, len(options), (ctypes.c_char_p * len(options))(*options))
            seen.update(
                {each: compiler._read(program, each).decode() for each in ("PTX", "ProgramLog")}
            )
        else:
            call(compiler, name, *arguments)

    kernel._Compiler._call = spy
    image = kernel.image(nvrtc, capability)
    magic, machine, flags = struct.unpack_from("<4s14xH28xI", image)
    assert (magic, machine) == (b"\x7fELF", 190)  # EM_CUDA.
    assert capability in (flags & 0xFF, flags >> 8 & 0xFF)  # Newer files moved the field.
    for name in ("signal", "update", "wait_until", "collective", "local_step", "rows", "rows_step"):
        assert f".text.symmem_{name}".encode() in image
    assert faults_in(seen["PTX"], seen["ProgramLog"]) == []
    listing = machine_code.disassemble(image)
    assert machine_code.slownesses_in(listing) == []
    assert machine_code.slownesses_in(machine_code.slowed_down(listing)) == [
        "a barrier has 2 system fences",
        "reduce has only 1 loads in flight",
        "copy has only 1 loads in flight",
    ]
    for name, planted in [("PTX", ".sys"), ("PTX", ".v4"), ("PTX", ".v2"), ("PTX", "trap;")]:
        seen[name] = seen[name].replace(planted, ".gpu")
    spilling = seen["ProgramLog"].replace(" 0 bytes spill stores", " 8 bytes spill stores", 1)
    assert len(faults_in(seen["PTX"], spilling)) == 15


def faults_in(ptx, log):
    functions = re.split(r"(?m)^(?=(?:\.\w+ )*\.(?:entry|func)\b)", ptx)

    def text_of(name):
        return "".join(each for each in functions if name in each.partition("(")[0])

    wide = r"(?:\.global)?\.(?:v4\.[ubf]32|v2\.[ubf]64)"
    wanted = [
        ("symmem_signal", r"atom\.acq_rel\.sys\.cas"),
        *(("symmem_update", rf"atom\.acq_rel\.sys\.{op}\.[ub]64") for op in ("add", "exch", "cas")),
        ("symmem_update", r"st\.release\.sys\.u64"),
        ("symmem_wait_until", r"ld\.acquire\.sys\.u64"),
        ("7barrier", r"ld\.acquire\.sys"),
        ("7barrier", r"st\.release\.sys"),
        ("7barrier", r"atom\.acq_rel\.gpu\.add"),
        *((name, access + wide) for name in ("4copy", "6reduce") for access in ("ld", "st")),
    ]
    faults = [f"{name} lacks {form}" for name, form in wanted if not re.search(form, text_of(name))]
    # Only a signal's lock and a barrier's count of arrivals concern this GPU alone.
    local = r"atom\.acquire\.gpu\.exch|st\.release\.gpu\.u32 \S+ 0;|atom\.acq_rel\.gpu\.add\.u32"
    if re.search(r"\.(acquire|release|acq_rel|relaxed)\.(?!sys)", re.sub(local, "", ptx)):
        faults.append("an ordered access has less than the system's scope")
    if "globaltimer" not in text_of("7barrier"):
        faults.append("no deadline")
    if "trap;" not in text_of("4stop"):
        faults.append("a fault does not stop the device")
    if set(re.findall(r"(\d+) bytes spill", log)) != {"0"}:
        faults.append("registers spill")
    return faults


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_kernels_compile_with_the_nvrtc_of_cuda_12(wheels, capability):
    nvrtc = next(wheels.glob("nvidia/*/lib/libnvrtc.so.12"))
    run_ranks(lambda rank: check_kernel(nvrtc, capability), 1, backend=None)


@pytest.mark.every_torch
@needs_cuda_torch
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_kernels_compile_with_torchs_nvrtc(capability):
    run_ranks(lambda rank: check_kernel(libraries.find_nvrtc().path, capability), 1, backend=None)


def test_a_gpu_newer_than_the_compiler_gets_ptx_and_an_old_one_an_error(wheels):
    def body(rank):
        nvrtc = next(wheels.glob("nvidia/*/lib/libnvrtc.so.12"))
        assert b".entry symmem_collective" in kernel.image(nvrtc, 999)
        with pytest.raises(symmem.BackendUnavailableError, match=r"sm_60.*too old"):
            kernel.image(nvrtc, 60)

    run_ranks(body, 1, backend=None)


def test_two_ranks_go_through_the_real_bootstrap_to_one_error(wheels):
    """Under torchrun, so that the processes end as a program's do."""
    output = torchrun(
        2,
        *("-m", f"{__package__}.real_bootstrap", rig.build(), wheels),
        cwd=rig.ROOT,
        env={"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
    )
    assert sorted(re.findall(r"rank \d is alive", output)) == ["rank 0 is alive", "rank 1 is alive"]


@pytest.mark.every_torch
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_all_ranks_get_an_error_and_go_on():
    def body(rank):
        assert not symmem.is_nvshmem_available()
        assert symmem.get_backend("cuda") is None
        for call in (
            lambda: symmem.empty(4, device="cuda"),
            lambda: symmem.init("cuda:0"),
            lambda: symmem.MemPool("cuda"),
        ):
            with pytest.raises(symmem.BackendUnavailableError, match="symmem doctor"):
                call()
        assert symmem.num_active_allocations("cuda") == 0
        symmem.collect("cuda")
        symmem.rendezvous(tensor := symmem.empty(4)).barrier()
        dist.barrier()
        del tensor

    run_ranks(body, 2)

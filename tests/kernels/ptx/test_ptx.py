"""Runs the cases, and then has ptxas assemble every snippet that they ran."""

import importlib
import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from symmem.testing import run_ranks

from ..support import interpret

REGISTERS = {"b": "pred", "c": "b16", "h": "b16", "r": "b32", "f": "f32", "l": "b64", "d": "f64"}


def run_cases(name):
    """Returns the text and the constraints of each snippet, except those that are wrong PTX."""
    from symmem.triton._interpreter.ptx import call

    snippets, prepared = set(), call._prepared

    def recording(text, constraints):
        snippets.add((text, constraints))
        return prepared(text, constraints)

    # Errors would otherwise give this function's line as the user's.
    recording.__code__ = recording.__code__.replace(co_filename=call.__file__)
    call._prepared = recording
    module = importlib.import_module(f"{__package__}.{name}")
    for case in [each for name, each in vars(module).items() if name.startswith("check_")]:
        case()
    return {each for each in snippets if "// wrong" not in each[0]}


def as_a_kernel(number, text, constraints):
    """The snippet as LLVM would place it, among registers of the kinds that it asks for."""
    kinds = [each.strip(" =&") for each in constraints.split(",") if "~" not in each]
    lines = [f".reg .{REGISTERS[k]} %op{n};" for n, k in enumerate(kinds) if not k.isdigit()]

    def register(found):
        kind = kinds[int(found[1])]
        return f"%op{kind if kind.isdigit() else found[1]}"

    lines.append(re.sub(r"\$(\d+)", register, text.replace("${:uid}", "0")))
    return "\n".join([f".visible .entry snippet_{number}() {{", *lines, "ret;", "}"])


def assemble(snippets, folder):
    kernels = [as_a_kernel(number, *each) for number, each in enumerate(sorted(snippets))]
    source = folder / "snippets.ptx"
    source.write_text("\n".join([".version 8.7", ".target sm_90", ".address_size 64", *kernels]))
    ptxas = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
    command = [ptxas, "-arch=sm_90", "-O0", source, "-o", folder / "snippets.cubin"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = source.read_text().splitlines()
    wrong = [lines[int(each) - 1] for each in re.findall(r"line (\d+)", result.stderr)]
    assert result.returncode == 0, "\n".join([result.stderr, *wrong])


@pytest.mark.parametrize(
    ("cases", "world"),
    [("arithmetic_cases", 1), ("memory_cases", 1), ("thread_cases", 1), ("rank_cases", 3)],
)
def test_cases_pass_and_are_real_ptx(cases, world, tmp_path):
    snippets = set().union(*interpret(lambda _: run_cases(cases), world, timeout=300))
    assert snippets
    assemble(snippets, tmp_path)


def test_the_assembler_refuses_what_is_not_ptx(tmp_path):
    with pytest.raises(AssertionError, match=r"ld\.release"):
        assemble([("ld.release.sys.u32 $0, [$1];", "=r,l")], tmp_path)


def test_the_compiler_deals_elements_to_threads_as_the_interpreter_does(tmp_path):
    """It also takes as many registers for `pack`."""

    def compile_barrier(_):
        os.environ.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
        import triton
        from triton.backends.compiler import GPUTarget

        from .common import small_blocks

        signature = {"pads": "*i64", "data": "*i8", "rank": "i32"}
        source = triton.compiler.ASTSource(small_blocks, signature)
        return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ttgir"]

    (text,) = run_ranks(compile_barrier, 1, backend=None, timeout=300)
    layouts = set(re.findall(r"tensor<4x!tt.ptr<i32>, (#\w+)>", text))
    assert layouts
    for each in layouts:
        assert f"{each} = #ttg.blocked<{{sizePerThread = [1], threadsPerWarp = [32]" in text

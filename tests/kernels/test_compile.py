"""Against NVSHMEM's own bitcode and headers. No GPU is needed."""

import ast
import dataclasses
import functools
import inspect
import itertools
import os
import re
import struct
from pathlib import Path

import pytest
import torch

from symmem.testing import run_ranks

from .support import interpret

NOT_NVSHMEMS = {"requires_nvshmem", "program_barrier"}
CALL = re.compile(r'tt\.extern_elementwise .*symbol = "(\w+)"\} : \((.*)\) -> (.+?) loc')


def in_a_rank(body, environment):
    def main(rank):
        os.environ.update(environment)
        return body()

    return run_ranks(main, 1, backend=None, timeout=500)[0]


def front_end(source):
    """Triton's first form of a kernel, which takes no linking."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    backend, context = make_backend(target := GPUTarget("cuda", 90, 32)), ir.context()
    options = backend.parse_options({})
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    return str(source.make_ir(target, options, functions, backend.get_module_map(), context))


def calls_in(text):
    """Each as its name, its result and its parameters, in LLVM's terms."""

    def kinds(types):
        # A call on a block is a call for each element. Only a generic pointer is LLVM's plain one.
        elements = re.sub(r"tensor<\d+x(.+?>?)>", r"\1", types)
        return re.sub(r'!tt\.ptr<i8, (0|"descriptor")>', "ptr", elements)

    return {(name, kinds(result), kinds(given)) for name, given, result in CALL.findall(text)}


def mismatches(calls, library):
    """LLVM drops the result of a call to a void function, if nothing uses it."""
    found = []
    for name, result, parameters in calls:
        declared = library.get(name, "nothing").replace("void", "i32")
        if declared != f"{result} ({parameters})":
            found.append(name)
    return found


@pytest.mark.slow
def test_each_call_has_the_types_of_the_librarys_function(device_library):
    def body():
        import llvmlite.binding as llvm
        from triton.compiler import ASTSource

        from symmem._backends.nvshmem import device_library, libraries, linked_kernels

        from . import everything

        module = llvm.parse_bitcode(libraries.find_device_library().read_bytes())
        library = {
            f.name: str(f.global_value_type) for f in module.functions if not f.is_declaration
        }
        sources = [everything.source(everything.everything, "*fp32", "*i64", "*i32", "i32")]
        sources += [
            everything.source(everything.by_type, f"*{element}", "i64", operation=operation)
            for element in (
                "i8",
                "i16",
                "i32",
                "i64",
                "u8",
                "u16",
                "u32",
                "u64",
                "fp16",
                "bf16",
                "fp32",
                "fp64",
            )
            for operation in device_library.REDUCTIONS
        ]
        for kernel in (linked_kernels.symmem_atomic, linked_kernels.symmem_transfer):
            sources.append(ASTSource(kernel, dict.fromkeys(kernel.arg_names, "i64")))
        calls = set().union(*(calls_in(front_end(each)) for each in sources))
        assert {name for name, *_ in calls} == set(device_library.SIGNATURES)
        assert mismatches(calls, library) == []
        planted = [
            ("nvshmemx_putmem_block", "i32", "i64, i64, i64, i32"),
            ("nvshmem_int_wait_until", "i32", "ptr, i64, i64"),
            ("nvshmem_signal_op", "i32", "ptr, i64, i32, i32"),
        ]
        assert len(mismatches(planted, library)) == 3

    in_a_rank(body, device_library)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 100])
def test_every_function_compiles_and_links(device_library, capability):
    def body():
        import triton
        from triton.backends.compiler import GPUTarget

        import symmem.triton as nvshmem
        from symmem._backends.nvshmem import device_library, linked_kernels

        from . import everything

        compiled = triton.compile(
            source := everything.source(everything.everything, "*fp32", "*i64", "*i32", "i32"),
            target=GPUTarget("cuda", capability, 32),
            options={"extern_libs": device_library.extern_libs(capability)},
        )
        functions = {name for name in nvshmem.__all__ if name.islower()} - NOT_NVSHMEMS
        assert functions <= set(
            re.findall(r"symmem\.triton\._gpu\.([a-z_]+?)__", front_end(source))
        )
        own = [
            linked_kernels.compiled(f"symmem_{name}", capability) for name in ("atomic", "transfer")
        ]
        for kernel in (compiled, *own):
            magic, machine, flags = struct.unpack_from("<4s14xH28xI", kernel.asm["cubin"])
            assert (magic, machine) == (b"\x7fELF", 190)  # EM_CUDA.
            assert capability in (flags & 0xFF, flags >> 8 & 0xFF)
            assert not re.findall(r"\.extern \.func.*nvshmem", kernel.asm["ptx"])
            # nvshmemx_cumodule_init looks these up.
            for name in ("nvshmemi_device_state_d", "nvshmemi_device_lib_version_d"):
                assert re.search(rf"\.visible .* {name}\b", kernel.asm["ptx"])
        # csrc/nvshmem/modules.cpp passes 16 parameters of 64 bits.
        for kernel in own:
            widths = re.findall(rf"\.param \.[ub](\d+) .*{kernel.name}_param_", kernel.asm["ptx"])
            assert set(widths) == {"64"}
            assert len(widths) <= 16

    in_a_rank(body, device_library)


@pytest.mark.slow
@pytest.mark.every_torch
def test_a_wait_acquires_and_loads_through_ptr_stay_wide(device_library):
    def body():
        import triton
        from triton.backends.compiler import GPUTarget

        from symmem._backends.nvshmem import device_library

        from . import everything

        return triton.compile(
            everything.source(everything.wide_load, "*fp32", "*fp32", "i32", aligned=(0, 1)),
            target=GPUTarget("cuda", 90, 32),
            options={"extern_libs": device_library.extern_libs(90)},
        ).asm["ptx"]

    in_order = r"(?s)ld\.volatile.*fence\.acq_rel\.sys.*bar\.sync.*ld\.global\.v4"
    assert re.search(in_order, in_a_rank(body, device_library))


def test_the_bitcode_is_the_newest_that_the_device_can_run(tmp_path):
    def chosen():
        from symmem._backends.nvshmem.device_library import extern_libs

        paths = (path for each in (80, 86, 90, 120) for path in extern_libs(each).values())
        return [Path(path).stem.removeprefix("libnvshmem_device") for path in paths]

    environment = {"NVSHMEM_LIB_DIR": str(tmp_path)}
    (tmp_path / "libnvshmem_device.bc").touch()  # NVSHMEM 3.4.5 has only this.
    assert in_a_rank(chosen, environment) == [""] * 4
    for capability in (75, 80, 89, 90, 100):  # In 3.9.1, the first is a copy of that for 90.
        (tmp_path / f"libnvshmem_device_sm_{capability}.bc").touch()
    assert in_a_rank(chosen, environment) == ["_sm_80", "_sm_80", "_sm_90", "_sm_100"]


def test_only_a_signal_that_adds_over_a_link_without_atomics_is_stopped(device_library):
    """The GPU's form of the functions runs under the interpreter, without its calls to NVSHMEM."""

    def stopped(rank):
        from triton.runtime import interpreter

        from symmem._backends.nvshmem.device_library import extern_libs
        from symmem.triton import _gpu

        from .narrow import kernel_of

        os.environ.update(device_library)
        builder, linked = interpreter.interpreter_builder, extern_libs(90, frozenset([2, 3]))
        builder.options = dataclasses.replace(builder.options, extern_libs=linked.items())
        _gpu.call = _gpu.call_once = lambda *arguments: 0
        _gpu.check_has_atomics = functools.partial(
            _gpu.check_has_atomics, _semantic=interpreter.interpreter_semantic
        )
        kernel = kernel_of("function: tl.constexpr, arguments", "function(*arguments)")
        forms = [(_gpu.signal_op, (0, 1)), (_gpu.putmem_signal_block, (0, 0, 8, 0, 1))]
        found = []
        for (function, first), sig_op, pe in itertools.product(forms, (9, 10), range(4)):
            try:
                kernel[(1,)](function, (*first, sig_op, pe))
            except interpreter.InterpreterError as error:
                found.append((sig_op, pe, f"rank {pe} has no atomics" in str(error)))
        return found

    assert interpret(stopped, 1, backend=None) == [[(10, 2, True), (10, 3, True)] * 2]


def test_a_mismatch_of_types_does_not_compile():
    def body():
        from . import everything

        with pytest.raises(Exception, match=r"nvshmem\.put") as caught:
            front_end(everything.source(everything.mismatched, "*fp32", "*i32"))
        assert "dest points to fp32, but source to int32" in str(caught.value.__cause__)

    in_a_rank(body, {})


def test_the_numbers_are_those_of_the_header(wheels):
    def body():
        import symmem.triton as nvshmem

        return {name: getattr(nvshmem, name).value for name in nvshmem.__all__ if name.isupper()}

    folder = wheels / "nvidia/nvshmem/include/device_host_transport"
    text = "".join(path.read_text() for path in folder.glob("*.h"))
    comparisons = re.findall(r"NVSHMEM_(CMP_[A-Z]{2})\b(?: = 0)?,", text)
    signals = {name: int(n) for name, n in re.findall(r"NVSHMEM_(SIGNAL_\w+) = (\d+)", text)}
    assert in_a_rank(body, {}) == {name: n for n, name in enumerate(comparisons)} | signals


@pytest.mark.every_torch
def test_both_forms_have_the_names_and_parameters_of_torchs():
    pytest.importorskip("triton")

    def parameters(rank):
        import symmem.triton as nvshmem

        functions = {name: getattr(nvshmem, name) for name in nvshmem.__all__ if name.islower()}
        return {
            name: list(inspect.signature(getattr(each, "fn", each)).parameters)
            for name, each in functions.items()
        }

    (ours,) = run_ranks(parameters, 1, backend=None)
    assert interpret(parameters, 1, backend=None) == [ours]

    path = Path(torch.__file__).parent / "distributed/_symmetric_memory/_nvshmem_triton.py"
    theirs = {
        node.name: [each.arg for each in node.args.args if each.arg != "_semantic"]
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and node.name in ours
    }
    assert theirs == {
        name: each for name, each in ours.items() if name not in ("ptr", "program_barrier")
    }

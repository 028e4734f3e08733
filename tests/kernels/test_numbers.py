"""16- and 8-bit floats under the interpreter. number_checks.py has the properties."""

import re
import sys

import pytest
import torch

import symmem
from symmem.testing import run_ranks

from .support import interpret


def one_plus_two():
    from .narrow import storing

    x, y, out = (torch.tensor(each).bfloat16() for each in (1, 2, 0))
    storing("x + y", [(), ()], ())[(1,)](out, x, y)
    return out.item()


def test_a_kernel_that_requires_nvshmem_agrees_with_torch():
    def body(rank):
        import symmem.triton as nvshmem

        from . import number_checks

        number_checks.run_all(nvshmem.requires_nvshmem)

    interpret(body, 1, backend=None)


@pytest.mark.every_torch
def test_after_install_a_plain_kernel_agrees_with_torch():
    def body(rank):
        symmem.install()
        assert "triton" not in sys.modules
        from . import number_checks

        number_checks.run_all(lambda kernel: kernel)

    interpret(body, 1)


def test_triton_may_come_first_and_is_wrong_by_itself():
    def body(rank):
        before = one_plus_two()
        if rank:
            symmem.install()
        else:
            __import__("symmem.triton")
        return before == 3, one_plus_two()

    assert interpret(body, 2) == [(False, 3)] * 2


def test_symmem_triton_may_be_the_first_to_import_triton_after_install():
    def body(rank):
        symmem.install()
        __import__("symmem.triton")
        return one_plus_two()

    assert interpret(body, 1) == [3]


def test_a_plain_kernels_atomics_lose_nothing_between_ranks():
    def body(rank):
        __import__("symmem.triton")
        from .narrow import HALVES, kernel_of

        kernel = kernel_of("x", "tl.atomic_add(x + tl.arange(0, 512) % 4, 1.0, scope='sys')")
        for dtype in HALVES:
            totals = symmem.zeros(4, dtype=dtype)
            handle = symmem.rendezvous(totals)
            handle.barrier()
            kernel[(1,)](handle.get_buffer(0, (4,), dtype))
            handle.barrier()
            assert totals.tolist() == [0 if rank else 256] * 4

    interpret(body, 2)


def test_reduce_rounds_its_sum_once_as_nvswitch_does():
    def body(rank):
        from . import portable
        from .narrow import HALVES, same

        torch.manual_seed(0)
        for dtype in HALVES:
            shares = torch.randn(3, 65).to(dtype)
            source, *others, dest = (symmem.empty(3 * 65, dtype=dtype) for _ in range(4))
            for each in (source, *others, dest):
                symmem.rendezvous(each)
            source[:65] = shares[rank]
            for name, function in {"sum": torch.sum, "min": torch.amin, "max": torch.amax}.items():
                portable.collectives[(1,)](*others, dest, source, 65, name)
                same(dest[:65], function(shares.float(), 0).to(dtype))

    interpret(body, 3)


CONSTANTS = (0.3, 1e-7, 1.234e-5, 1.0039063, 1.00048828125001, -3e38, 70000)


def constant(number, name):
    from .narrow import storing

    return storing(f"tl.full([], {number}, tl.{name})", [], ())


@pytest.mark.slow
def test_constants_and_refusals_are_those_of_tritons_compiler():
    cases = [(number, name) for name in ("bfloat16", "float16") for number in CONSTANTS]

    def compiled(rank):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        from .narrow import storing
        from .number_checks import REFUSED

        def for_sm_90(kernel, *types):
            signature = dict(zip(kernel.arg_names, (f"*{each}" for each in types), strict=True))
            return triton.compile(ASTSource(kernel, signature), target=GPUTarget("cuda", 90, 32))

        for_sm_90(storing("x + y", [(16,)] * 2, (16,)), "fp32", "bf16", "bf16")
        for text, source, target in REFUSED:
            with pytest.raises((RuntimeError, AssertionError, triton.CompilationError)):
                for_sm_90(storing(text, [(16,)] * 2, (16,)), target, source, source)
        stored = []
        for number, name in cases:
            kernel = for_sm_90(constant(number, name), "bf16" if name == "bfloat16" else "fp16")
            stored.append(int(re.search(r"\bi16 (-?\d+), ptr", kernel.asm["llir"])[1]))
        return stored

    def interpreted(rank):
        __import__("symmem.triton")
        stored = []
        for number, name in cases:
            constant(number, name)[(1,)](out := torch.empty((), dtype=getattr(torch, name)))
            stored.append(out.view(torch.int16).item())
        return stored

    assert interpret(interpreted, 1, backend=None) == run_ranks(
        compiled, 1, backend=None, timeout=300
    )

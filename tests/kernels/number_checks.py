"""Seeded properties of narrow floats in kernels. test_numbers.py runs every ``check_`` function."""

import contextlib
import functools
import io
import itertools
import math
from fractions import Fraction

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from .narrow import BYTES, HALVES, every_value, kernel_of, same, samples, small, storing

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


class Runner:
    """``wrap`` chooses the launch: it is the identity, or ``requires_nvshmem``."""

    def __init__(self, wrap):
        self.wrap = wrap

    def launch(self, kernel, *args, **kwargs):
        self.wrap(kernel)[(1,)](*args, **kwargs)

    def result(self, expression, like, *inputs, before=""):
        out = torch.empty(like.shape, dtype=like.dtype)
        kernel = storing(expression, [each.shape for each in inputs], like.shape, before)
        self.launch(kernel, out, *inputs)
        return out

    def gives(self, expression, expected, *inputs, before=""):
        found = self.result(expression, expected, *inputs, before=before)
        same(found, expected, f"{expression} of {[each.dtype for each in inputs]}")


def ordered(function, x, y):
    """torch leaves open which of two zeros is the larger."""
    signs = function(torch.ones_like(x).copysign(x), torch.ones_like(y).copysign(y))
    return torch.where(x == y, x.copysign(signs), function(x, y))


def check_arithmetic_and_comparisons(run):
    for dtype in HALVES:
        x, y, z = (samples(dtype) for _ in range(3))
        for text in (
            "x + y",
            "x - y",
            "x * y",
            "x < y",
            "x <= y",
            "x > y",
            "x >= y",
            "x == y",
            "x != y",
        ):
            run.gives(text, eval(text), x, y)
        keep_nan = "propagate_nan=tl.PropagateNan.ALL"
        for text, expected in {
            "tl.where(x == 0, y, -x)": torch.where(x == 0, y, -x),
            "tl.abs(x)": x.abs(),
            "x / y": x.float() / y.float(),
            "x % 3": x.double().fmod(3).float(),
            "x + y.to(tl.float32)": x.float() + y.float(),
            "x * 0.3 + 2": x * torch.tensor(0.3, dtype=dtype) + 2,
            "(x < y).to(x.dtype)": (x < y).to(dtype),
            "tl.where(x > y, z, 1.5)": torch.where(x > y, z, 1.5),
            "tl.minimum(x, y)": ordered(torch.fmin, x, y),
            "max(x, y)": ordered(torch.fmax, x, y),
            f"tl.minimum(x, y, {keep_nan})": ordered(torch.minimum, x, y),
            f"tl.maximum(x, y, {keep_nan})": ordered(torch.maximum, x, y),
            "tl.clamp(x, -1.0, 2.0)": x.nan_to_num(-1).clamp(-1, 2),
            f"tl.clamp(x, -1.0, 2.0, {keep_nan})": x.clamp(-1, 2),
        }.items():
            run.gives(text, expected, x, y, z)
        for name in (
            "exp",
            "exp2",
            "log",
            "log2",
            "sqrt",
            "rsqrt",
            "sin",
            "cos",
            "erf",
            "floor",
            "ceil",
        ):
            for text in (f"tl.{name}(x)", f"x.{name}()"):
                with pytest.raises(triton.TritonError):
                    run.result(text, x, x)
    x, y = (samples(dtype) for dtype in BYTES)
    run.gives("x + y", x.half() + y.half(), x, y)
    run.gives("tl.abs(x)", x.float().abs(), x)


def nearest(exact, dtype):
    """Searches torch's values for the one that is nearest to a fraction, with ties to even."""
    guess = int(torch.tensor(abs(float(exact))).to(dtype).view(torch.int16))
    near = {
        bits: torch.tensor(bits).short().view(dtype).item()
        for bits in (guess - 1, guess, guess + 1)
    }
    best = min(near, key=lambda bits: (abs(Fraction(near[bits]) - abs(exact)), bits % 2))
    return math.copysign(near[best], exact)


def check_fma_rounds_once(run):
    for dtype in HALVES:
        x, y, z = (torch.rand(3, 128) + 1).to(dtype)
        z *= -(torch.rand(128) ** 8) - 0.001
        # This product is a tie, which only a tiny addend breaks.
        x[:2], y[:2], z[:2] = 1.5, 1 + torch.finfo(dtype).eps, torch.finfo(dtype).tiny / 64
        z[1] *= -1
        triples = (map(Fraction, each) for each in torch.stack([x, y, z], 1).tolist())
        expected = torch.tensor([nearest(a * b + c, dtype) for a, b, c in triples]).to(dtype)
        assert expected[0] != expected[1]
        run.gives("tl.fma(x, y, z)", expected, x, y, z)


def around_each_tie(dtype):
    """Each midpoint between two of the format's values, and the float32 on either side of it."""
    values = every_value(dtype).double().nan_to_num()
    ties = ((values + values.roll(1)) / 2).float()
    return torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), values.float()])


def saturated(values, dtype):
    largest = torch.finfo(dtype).max if dtype in BYTES else math.inf
    return values.float().clamp(-largest, largest).to(dtype)


def check_casts_between_floats(run):
    for dtype in (*HALVES, *BYTES):
        values = every_value(dtype)
        for target in (torch.float32, *HALVES, *((torch.float64, *BYTES) * (dtype in HALVES))):
            run.gives("x", saturated(values, target), values)
        for x in (around_each_tie(dtype), samples(torch.float32)):
            run.gives("x", saturated(x, dtype), x)
            if dtype != torch.float8_e4m3fn:
                sizes = values.float().abs().nan_to_num(0, math.inf).unique()
                below = sizes[torch.searchsorted(sizes, x.abs(), right=True) - 1].copysign(x)
                expected = torch.where(x.isnan(), x, below).to(dtype)
                run.gives("x.to(out.dtype.element_ty, fp_downcast_rounding='rtz')", expected, x)
        bits = values.view(torch.int8 if dtype in BYTES else torch.int16)
        run.gives("x.to(out.dtype.element_ty, bitcast=True)", bits, values)
        run.gives("x.to(out.dtype.element_ty, bitcast=True)", values, bits)
    for dtype in HALVES:  # By way of float32, this would round to a tie and then down.
        step = torch.finfo(dtype).eps
        x = torch.tensor(1 + step / 2 + 2**-40, dtype=torch.float64)
        run.gives("x", torch.tensor(1 + step, dtype=dtype), x)


def check_tritons_own_8_bit_float(run):
    """fp8e4b15 has the bits of float8_e4m3fn, with a bias that is larger by 8, and no NaN."""
    values = every_value(torch.float8_e4m3fn)
    bits = values.view(torch.int8)
    expected = values.float().div(256).nan_to_num(1.875).copysign(bits)
    run.gives("x.to(tl.float8e4b15, bitcast=True).to(tl.float32)", expected, bits)
    there_and_back = "x.to(tl.float8e4b15).to(tl.float16)"
    run.gives(there_and_back, expected.clamp(-1.75, 1.75), expected)
    x = torch.tensor([1.0625, -1.0624, math.inf, math.nan])
    run.gives(there_and_back, torch.tensor([1.125, -1, 1.75, 1.75]), x)


def check_casts_with_integers(run):
    for dtype in HALVES:
        x = samples(dtype, 512)
        run.gives("x.to(tl.int1)", x != 0, x)
        for target in (torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64):
            info = torch.iinfo(target)
            for_nan = info.min if info.bits == 64 else 0
            expected = [
                for_nan if math.isnan(v) else int(max(min(v, info.max), info.min))
                for v in x.tolist()
            ]
            run.gives("x", torch.tensor(expected, dtype=target), x)
        run.gives("x", x.float().nan_to_num(0).clamp(-(2**15), 2**15 - 1).short().char(), x)
        for source in (torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64):
            integers = torch.randint(-(2**17), 2**17, (512,)).to(source)
            run.gives("x", integers.to(dtype), integers)
    just_over_a_tie = torch.tensor(2**60 + 2**52 + 1)
    run.gives("x", torch.tensor(2.0**60 + 2.0**53).bfloat16(), just_over_a_tie)


def check_scalars(run):
    for dtype in HALVES:
        x = samples(dtype, 256)
        out, tenth = torch.empty(256), torch.tensor(0.1, dtype=dtype)
        truncated = torch.tensor(0.099609375).bfloat16()
        body = "at = tl.arange(0, 256)\ntl.store(out + at, tl.load(x + at) * scale)"
        for annotation, expected in {
            "": x.float() * 0.1,
            ": tl.constexpr": x * tenth,
            ": tl.float64": x.double() * 0.1,
            f": tl.{str(dtype)[6:]}": x * (tenth if dtype == torch.float16 else truncated),
        }.items():
            kernel = kernel_of(f"out, x, scale{annotation} = 0.1", body)
            for args, kwargs in (((0.1,), {}), ((), {"scale": 0.1}), ((), {})):
                run.launch(kernel, out.zero_(), x, *args, **kwargs)
                same(out, expected.float(), annotation)
        run.gives("x * a", x.float() * 0.1, x, before="a, b = 0.1, 0.2")
        for before in (
            "pair = (0.1, 0.2)\na, _ = pair",
            "pair: tl.constexpr = (0.1, 0.2)\na, _ = pair",
            "a: tl.float32 = 0.1",
        ):
            run.gives("x * a", x.float() * 0.1, x, before=before)
        run.gives("x * pair[0]", x.float() * 0.1, x, before="pair = [0.1, 0.2]")
        run.gives("x * (0.1 if tl.program_id(0) == 0 else 0.2)", x.float() * 0.1, x)
        run.gives("x * (0.1 if True else 1 // 0)", x * tenth, x)
        before = "a: tl.constexpr\nn: tl.constexpr\na, n = 0.1, 256"
        run.gives("tl.load(px + tl.arange(0, n)) * a", x * tenth, x, before=before)
        run.gives("tl.constexpr(0.1) * x", tenth * x, x)
        before = "for i in range(3): pass"
        run.gives(
            "tl.where(x.shape[0] > i, x.shape[0] * i, 0)", torch.tensor(512), x, before=before
        )
        counted = x.float() * 257 if dtype == torch.bfloat16 else (x * 257).float()
        for loop, expected in {
            "range": counted,
            "tl.range": counted,
            "tl.static_range": (x * torch.tensor(257, dtype=dtype)).float(),
        }.items():
            before = f"y = x.to(tl.float32)\nfor i in {loop}(257, 258): y = (x * i).to(tl.float32)"
            run.gives("y", expected, x, before=before)
        for value in (-0.0, 0.0, 2.0):
            before = "y = 0\nif x: y = 1"
            run.gives(
                "y", torch.tensor(int(value != 0)), torch.tensor(value).to(dtype), before=before
            )


def check_python_sees_a_scalars_value(run):
    for dtype in (torch.float32, *HALVES, *BYTES):
        x = torch.tensor(2.5).to(dtype)
        for text, expected in {"float(x)": 2.5, "int(x)": 2, "len(f'{x:.3f}')": 5}.items():
            run.gives(text, torch.tensor(expected), x)
        with pytest.raises(triton.TritonError, match="cannot be interpreted as an integer"):
            run.result("(1, 2, 3)[x]", x, x)


def check_a_grid_sees_the_arguments_as_given(run):
    out = torch.zeros(4)
    kernel = run.wrap(kernel_of("out, share", "tl.store(out + tl.program_id(0), float(share))"))
    kernel[lambda given: (math.ceil(given["share"] * len(given["out"])),)](out, 0.625, num_warps=1)
    assert out.tolist() == [0.625, 0.625, 0.625, 0]


def check_a_comparison_of_scalars_joins_a_mask(run):
    x = small(8, dtype=torch.bfloat16)
    for scalar in ("tl.program_id(0) < 1", "tl.load(px) < 9"):
        load = f"tl.load(px + tl.arange(0, 8), ({scalar}) & (x > 0), other=7)"
        run.gives(load, torch.where(x > 0, x, 7), x)


def check_and_or_and_not_apply_to_each_element(run):
    x, y = small(2, 32, dtype=torch.bfloat16)
    for text, expected in {
        "x > 0 and y > 0": (x > 0) & (y > 0),
        "x > 0 or not y > 0 or x < -2": (x > 0) | (y <= 0) | (x < -2),
        "True and x > 0 and 1": x > 0,
        "tl.program_id(0) > 0 or x > 0": x > 0,
        "tl.num_programs(0) and x > 0": x > 0,
        "tl.program_id(0) or x > 0": x > 0,
        "(y > 0 and False and 1 // 0) or not px or x > 0": x > 0,
    }.items():
        run.gives(text, expected, x, y)


def check_padding(run):
    for dtype in (*HALVES, *BYTES):
        x, kept = small(16, dtype=dtype), torch.arange(16) < 5
        for other in ("0.3", "-1e9", "float('-inf')", "float('nan')"):
            expected = saturated(torch.where(kept, x.float(), eval(other)), dtype)
            load = f"tl.load(px + at, at < 5, other={other})"
            run.gives(load, expected, x, before="at = tl.arange(0, 16)")
    for dtype in HALVES:
        x = small(16, dtype=dtype)
        expected = torch.where(kept, x, math.nan)
        run.gives("tl.make_tensor_descriptor(px, [5], [1], [16], 'nan').load([0])", expected, x)
        out, wide = torch.empty_like(x), TensorDescriptor(x.float() / 3, [16], [1], [16])
        kernel = kernel_of("out, a, b", "out.store([0], a.load([0]) + b.load([0]))")
        padded = TensorDescriptor(x, [5], [1], [16], "nan")
        run.launch(kernel, TensorDescriptor.from_tensor(out, [16]), padded, wide)
        same(out, (expected + wide.base).to(dtype))


def tree_sum(x):
    return x[0] if len(x) == 1 else tree_sum(torch.add(*x.chunk(2)))


def tree_scan(x):
    for distance in (2**step for step in range(len(x).bit_length() - 1)):
        x = torch.cat([x[:distance], x[:-distance] + x[distance:]])
    return x


def check_reductions_and_scans(run):
    for dtype in HALVES:
        x = torch.randn(4, 16).to(dtype)
        for text, expected in {
            "tl.sum(x)": tree_sum(x.flatten()),
            "tl.sum(x, keep_dims=True)": tree_sum(x.flatten()).view(1, 1),
            "tl.sum(x, 0)": tree_sum(x),
            "tl.sum(x, -1, keep_dims=True)": tree_sum(x.T)[:, None],
            "tl.reduce(x, 1, add)": tree_sum(x.T),
            "tl.max(x, 1)": x.amax(1),
            "tl.min(x)": x.min(),
            "tl.argmax(x, 1)": x.argmax(1),
            "tl.max(x, 1, return_indices=True)[0]": x.amax(1),
            "tl.argmin(x, 0)": x.argmin(0),
            "tl.flip(x, 1)": x.flip(1),
        }.items():
            run.gives(text, expected, x)
        run.gives("tl.sort(x)", x[0, :8].sort().values, x[0, :8])
        run.gives("tl.topk(x, 2)", x[0, :8].topk(2).values, x[0, :8])
        ones = torch.ones(4096, dtype=dtype)  # One after another, their sum would stop growing.
        is_widened = dtype == torch.bfloat16 and VERSION < (3, 9)
        run.gives("tl.cumsum(x)", tree_scan(ones.float() if is_widened else ones).to(dtype), ones)
        run.gives("tl.sum(x, 0)", torch.full((2,), 4096.0), ones[:, None].repeat(1, 2))
        x, signs = small(2, 8, dtype=dtype), torch.randn(2, 8).sign().to(dtype)
        run.gives("tl.sum(x, 1, dtype=tl.float32) + 0.5", x.float().sum(1) + 0.5, x)
        run.gives("tl.cumsum(x, 1, reverse=True)", x.flip(1).cumsum(1).flip(1), x)
        run.gives("tl.cumprod(x, 1)", (signs * 2).cumprod(1), signs * 2)
        run.gives("tl.associative_scan(x, 0, add)", x.cumsum(0), x)
        expected = x.clone()
        for at in range(1, 8):
            expected[:, at] += expected[:, at - 1] * signs[:, at]
        run.gives("tl.associative_scan((x, y), 1, affine)[1] + 9", expected + 9, signs, x)
    ones = torch.ones(512).bfloat16()
    run.gives("tl.reduce(x, 0, add)", torch.tensor(512.0), ones)
    for dtype in BYTES:
        x = torch.randn(16).to(dtype)
        run.gives("tl.max(x)", x.float().max(), x)


def check_dot(run):
    for dtype in (*HALVES, *BYTES):
        for batch in ((), (2,)):
            x, y = torch.randn(*batch, 16, 32).to(dtype), torch.randn(*batch, 32, 16).to(dtype)
            z = torch.randn(*batch, 16, 16)
            found = run.result("tl.dot(x, y, z)", z, x, y, z)
            torch.testing.assert_close(found, x.float() @ y.float() + z)
    x, y = small(16, 32, dtype=BYTES[0]), small(32, 16, dtype=BYTES[1])
    run.gives("tl.dot(x, y, out_dtype=tl.float16)", (x.float() @ y.float()).half(), x, y)
    # Each step of 16 adds 1, which an accumulator of float16 loses at 2048.
    x, z = torch.full((32, 32), 0.25).half(), torch.full((32, 32), 2048.0).half()
    run.gives("tl.dot(x, y, z, out_dtype=tl.float16)", z, x, x, z)
    run.gives("tl.dot(x, y, z)", z.float() + 2, x, x, z.float())


def check_dot_scaled(run):
    scales = torch.randint(124, 130, (16, 2), dtype=torch.uint8)
    scales[3, 1] = 255
    factors = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    packed = torch.randint(256, (16, 32), dtype=torch.uint8)
    nibbles = torch.stack([packed % 16, packed // 16], -1).flatten(1).long()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    operands = {"e2m1": (packed, torch.cat([sizes, -sizes])[nibbles])}
    for name, dtype in zip(("e4m3", "e5m2"), BYTES, strict=True):
        x = small(16, 64, dtype=dtype)
        operands[name] = x, x.float()
    y = small(64, 16, dtype=torch.bfloat16) * 2**20  # No float16 is as large.
    for name, (x, values) in operands.items():
        expected = (values * factors) @ y.float()
        of_x, of_y = f"tl.constexpr('{name}')", "tl.constexpr('bf16')"
        run.gives(f"tl.dot_scaled(x, z, {of_x}, y, None, {of_y})", expected, x, y, scales)
        turned = f"tl.dot_scaled(y.T, None, {of_y}, x.T, z, {of_x})"
        run.gives(turned, expected.T, x, y, scales)


def check_atomics(run):
    for dtype in HALVES:
        x, y = samples(dtype, 64), samples(dtype, 64)
        old, at = x.clone(), "px + tl.arange(0, 64)"
        found = run.result(f"tl.atomic_add({at}, y, y > 0)", x, x, y)
        same(found[y > 0], old[y > 0])
        same(x, torch.where(y > 0, old + y, old))
        x, y = torch.randn(2, 64).to(dtype)
        expected = functools.reduce(torch.add, y, x[0])
        run.result("tl.atomic_add(px + tl.zeros([64], tl.int32), y)", x, x, y)
        same(x[0], expected)
        x, y = small(32, 32, dtype=dtype), small(32, 32, dtype=dtype)
        old, turned = x.clone(), "(px + tl.arange(0, 1024).reshape(32, 32)).T"
        run.gives(f"tl.atomic_add({turned}, y)", old.T, x, y)
        same(x, old + y.T)
        x, y = torch.randn(2, 64).to(dtype)
        old, guess = x.clone(), torch.where(y > 0, x, x + 100)
        run.gives(f"tl.atomic_cas({at}, z, y)", old, x, y, guess)
        same(x, torch.where(y > 0, y, old))


def check_printing(run):
    for dtype in (*HALVES, *BYTES):
        x = torch.tensor([1.5, -2]).to(dtype)
        bits = x.view(torch.uint8 if dtype in BYTES else torch.uint16).tolist()
        before = "tl.device_print('x', x)\nprint(x)\ntl.device_print('x', x, hex=True)"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run.gives("x", x, x, before=before)
        assert output.getvalue().count("[ 1.5 -2. ]") == 2
        assert f"[{bits[0]:#x} {bits[1]:#x}]" in output.getvalue()


#: What Triton cannot compile for sm_90: an expression, its operands' type, and its result's.
REFUSED = [
    *((text, "fp8e5", "fp32") for text in ("x + y", "x * 2.0", "x < y", "-x")),
    *((f"tl.{text}", "fp8e4nv", "fp32") for text in ("maximum(x, y)", "fma(x, y, y)", "cumsum(x)")),
    *((f"tl.{text} + x.to(tl.float32)", "fp8e4nv", "fp32") for text in ("sum(x)", "argmax(x, 0)")),
    ("x", "fp64", "fp8e5"),
    ("x", "fp8e5", "fp64"),
    ("x", "fp8e5", "fp8e4nv"),
    ("x.to(tl.float8e4b8).to(tl.float32)", "fp32", "fp32"),
    ("x.to(tl.float8e4b15).to(tl.float32)", "bf16", "fp32"),
    ("x.to(tl.float8e4nv, fp_downcast_rounding='rtz')", "fp32", "fp32"),
    ("x.to(tl.float8e5, fp_downcast_rounding='rtz')", "fp16", "fp32"),
    ("x.to(tl.float16, fp_downcast_rounding='rtz')", "fp64", "fp32"),
    ("tl.atomic_cas(px, 0.0, 1.0)", "bf16", "bf16"),
    ("tl.full([16], 0.3, tl.float8e5)", "fp8e5", "fp8e5"),
    ("tl.full([16], float('inf'), tl.float8e4nv)", "fp8e4nv", "fp8e4nv"),
]
#: Triton widens these operands from 3.9, and cannot compile them before.
DIVISIONS = [("x / y", "fp8e5", "fp32"), ("tl.fdiv(x, y)", "bf16", "bf16")]
if VERSION < (3, 9):
    REFUSED += DIVISIONS
TYPES = dict(
    zip(
        ("bf16", "fp16", "fp8e4nv", "fp8e5", "fp32", "fp64"),
        (*HALVES, *BYTES, torch.float32, torch.float64),
        strict=True,
    )
)


def check_what_only_a_newer_triton_runs(run):
    if VERSION >= (3, 8):
        for dtype, number in itertools.product(BYTES, (0, 1.5, -(2**-9))):
            expected = torch.full([4], number).to(dtype)
            run.gives(f"tl.full([4], {number}, out.dtype.element_ty)", expected)
    if VERSION >= (3, 9):
        for text, source, _ in DIVISIONS:
            x, y = torch.randn(2, 16).to(TYPES[source])
            run.gives(text, x.float() / y.float(), x, y)


def check_what_no_gpu_runs_raises(run):
    for text, source, target in REFUSED:
        x, like = small(16, dtype=TYPES[source]), torch.empty(16, dtype=TYPES[target])
        # Before 3.8, Triton's own interpreter has no fp8e4b8, and no constants of 8 bits.
        with pytest.raises(Exception, match=r"does not compile for an NVIDIA GPU|fp8e4b8|get_fp8"):
            run.result(text, like, x, x)


def run_all(wrap):
    for name, check in globals().items():
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(Runner(wrap))

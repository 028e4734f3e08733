"""Instructions on registers, against Python's integers and torch's floats."""

import itertools
import math
import operator

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from symmem import SymmemError

from .common import asm, elementwise, once, refused, site, small_blocks

SIGNED = {16: torch.int16, 32: torch.int32, 64: torch.int64}
FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
NUMBERS = [0.0, -0.0, 1.0, -2.5, 3.5, 0.1, 257.0, 7e4, -3e9, math.inf, math.nan]


def as_type(number, kind):
    width = int(kind[1:])
    number %= 1 << width
    return number - (1 << width) * (kind[0] == "s" and number >> width - 1)


def edges(kind):
    top = 1 << int(kind[1:]) - 1
    return [as_type(each, kind) for each in (0, 1, 7, 33, -1, -5, top, top - 1, 0x9E3779B97F4A7C15)]


def tensor(numbers, kind):
    width = max(int(kind[1:]), 16)
    return torch.tensor([as_type(each, f"s{width}") for each in numbers], dtype=SIGNED[width])


def agrees(text, function, result, *kinds, where=lambda *_: True):
    rows = [each for each in itertools.product(*map(edges, kinds)) if where(*each)]
    wanted = tensor([function(*row) for row in rows], result)
    inputs = [tensor(*each) for each in zip(zip(*rows, strict=True), kinds, strict=True)]
    got = elementwise(text, wanted.dtype, *inputs)
    wrong = [(row, x, y) for row, x, y in zip(rows, got, wanted, strict=True) if x != y]
    assert not wrong, (text, wrong[:3])


def quotient(x, y):
    return abs(x) // abs(y) * (-1 if (x < 0) != (y < 0) else 1)


def check_integer_arithmetic():
    for sign, width in itertools.product("us", SIGNED):
        kind, wide = f"{sign}{width}", f"{sign}{2 * width}"
        binary = {
            **{"add": operator.add, "sub": operator.sub, "min": min, "max": max},
            **{"mul.lo": operator.mul, "mul.hi": lambda x, y, width=width: x * y >> width},
        }
        for name, function in binary.items():
            agrees(f"{name}.{kind} $0, $1, $2;", function, kind, kind, kind)
        for name, function in {"div": quotient, "rem": lambda x, y: x - y * quotient(x, y)}.items():
            agrees(f"{name}.{kind} $0, $1, $2;", function, *[kind] * 3, where=lambda _, y: y)
        agrees(f"mad.lo.{kind} $0, $1, $2, $3;", lambda x, y, z: x * y + z, *[kind] * 4)
        agrees(f"shr.{kind} $0, $1, $2;", lambda x, by: x >> min(by, 64), kind, kind, "u32")
        if width < 64:
            agrees(f"mul.wide.{kind} $0, $1, $2;", operator.mul, wide, kind, kind)
            text = f"mad.wide.{kind} $0, $1, $2, $3;"
            agrees(text, lambda x, y, z: x * y + z, wide, kind, kind, wide)
    agrees("neg.s32 $0, $1;", operator.neg, "s32", "s32")
    agrees("abs.s16 $0, $1;", abs, "s16", "s16")


def check_logic():
    for kind in ("b16", "b32", "b64"):
        for name in ("and", "or", "xor"):
            agrees(f"{name}.{kind} $0, $1, $2;", getattr(operator, f"__{name}__"), *[kind] * 3)
        agrees(f"not.{kind} $0, $1;", operator.invert, kind, kind)
        agrees(f"cnot.{kind} $0, $1;", operator.not_, kind, kind)
        agrees(f"shl.{kind} $0, $1, $2;", lambda x, by: x << min(by, 64), kind, kind, "u32")
    agrees("popc.b64 $0, $1;", int.bit_count, "u32", "b64")
    agrees("clz.b32 $0, $1;", lambda x: 32 - x.bit_length(), "u32", "b32")
    agrees("bfe.u32 $0, $1, 4, 9;", lambda x: x >> 4 & 511, "u32", "u32")
    agrees("bfe.s32 $0, $1, 8, 8;", lambda x: as_type(x >> 8, "s8"), "s32", "s32")
    agrees("bfe.s32 $0, $1, 28, 8;", lambda x: x >> 28, "s32", "s32")
    agrees("bfe.s64 $0, $1, 3, 0;", lambda x: 0, "s64", "s64")
    agrees("bfi.b32 $0, $1, $2, 8, 4;", lambda x, y: y & ~0xF00 | (x & 15) << 8, *["b32"] * 3)
    agrees("lop3.b32 $0, $1, $2, $3, 0xea;", lambda x, y, z: x & y | z, *["b32"] * 4)

    def permuted(x, y):
        return y >> 24 | (x & 255) << 8 | (x >> 31) * 0xFF0000 | (y & 255) << 24

    agrees("prmt.b32 $0, $1, $2, 0x4b07;", permuted, *["b32"] * 3)


def check_conversions_between_integers():
    kinds = ("s8", "u16", "s32", "u32", "s64", "u64")
    for target, source in itertools.permutations(kinds, 2):
        agrees(
            f"cvt.{target}.{source} $0, $1;", lambda x, to=target: as_type(x, to), target, source
        )
    agrees("cvt.sat.u16.s32 $0, $1;", lambda x: min(max(x, 0), 65535), "u16", "s32")
    agrees("cvt.sat.s32.u64 $0, $1;", lambda x: min(x, 2**31 - 1), "s32", "u64")


def check_packing():
    agrees("mov.b64 $0, {$1, $2};", lambda low, high: high << 32 | low, "b64", "b32", "b32")
    agrees("mov.b64 {_, $0}, $1;", lambda x: x >> 32, "b32", "b64")
    text = "{.reg .b8 a<4>; mov.b32 {a0, a1, a2, a3}, $1; mov.b32 $0, {a3, a2, a1, a0};}"
    agrees(text, lambda x: int.from_bytes(x.to_bytes(4, "big"), "little"), "b32", "b32")
    text = "{.reg .b128 both; mov.b128 both, {$1, $2}; mov.b128 {_, $0}, both;}"
    agrees(text, lambda _, high: high, *["b64"] * 3)


def selecting(comparison):
    return f"{{.reg .pred p, q; {comparison} selp.b32 $0, 1, 0, p;}}"


def check_predicates():
    for kind, name in itertools.product(
        ("s16", "u32", "s64"), ("eq", "ne", "lt", "le", "gt", "ge")
    ):
        agrees(
            selecting(f"setp.{name}.{kind} p, $1, $2;"), getattr(operator, name), "b32", kind, kind
        )
    agrees(selecting("setp.hs.u32 p, $1, $2;"), operator.ge, "b32", "u32", "u32")
    text = selecting("setp.gt.s32 q, $1, 0; setp.lt.and.s32 q|p, $1, $2, !q;")
    agrees(text, lambda x, y: y <= x <= 0, *["s32"] * 3)
    text = selecting(
        "setp.eq.s32 p, $1, -1; setp.eq.s32 q, $2, 7; xor.pred p, p, q; not.pred p, p;"
    )
    agrees(text, lambda x, y: (x == -1) == (y == 7), *["s32"] * 3)


def check_branches_scopes_and_constants():
    counts_bits = """{
        .reg .pred done;  /* Each element loops as often as it has bits. */
        .reg .b32 left, less;
        mov.b32 left, $1;
        mov.b32 $0, 0;
    top_${:uid}:
        setp.eq.b32 done, left, 0;
        @done bra end;
        sub.u32 less, left, 1; and.b32 left, left, less;  // A comment; with a semicolon.
        add.u32 $0, $0, 1;
        bra.uni top_${:uid};
    end:
    }"""
    agrees(counts_bits, int.bit_count, "u32", "u32")
    shadows = """{
        .reg .b32 %r<2>;
        mov.b32 %r1, 0x10;
        { .reg .b32 %r<2>; mov.b32 %r1, 010; bra over; mov.b32 %r1, 0; over: add.s32 $0, $1, %r1; }
        { bra over; mov.b32 %r1, 0; over: add.s32 $0, $0, %r1; }
        mad.lo.s32 $0, WARP_SZ, -0b11, $0;
    }"""
    agrees(shadows, lambda x: x + 8 + 16 - 96, "s32", "s32")
    agrees("mov.b32 $0, 0f3F800000;", lambda _: 0x3F800000, "b32", "b32")
    agrees("mov.f32 $0, -1.5e0;", lambda _: 0xBFC00000, "b32", "b32")


def same_floats(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def check_floats():
    left, right = torch.tensor(list(itertools.product(NUMBERS, NUMBERS)), dtype=torch.float64).T
    binary = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "max": torch.fmax}
    for kind, dtype in FLOATS.items():
        x, y = left.to(dtype).contiguous(), right.to(dtype).contiguous()
        for name, function in binary.items():
            same_floats(elementwise(f"{name}.{kind} $0, $1, $2;", dtype, x, y), function(x, y))
        tests = {"ne": (x < y) | (x > y), "geu": ~(x < y), "nan": x.isnan() | y.isnan()}
        for name, wanted in tests.items():
            got = elementwise(selecting(f"setp.{name}.{kind} p, $1, $2;"), torch.int32, x, y)
            assert torch.equal(got.bool(), wanted)
    x, y = left.float(), right.float()
    for kind in ("f16", "bf16"):
        dtype = FLOATS[kind]
        same_floats(elementwise(f"cvt.rn.{kind}.f32 $0, $1;", dtype, x), x.to(dtype))
        same_floats(
            elementwise(f"cvt.f32.{kind} $0, $1;", x.dtype, x.to(dtype)), x.to(dtype).float()
        )
        pairs = elementwise(f"cvt.rn.{kind}x2.f32 $0, $1, $2;", torch.int32, x, y)
        same_floats(pairs.view(dtype), torch.stack([y, x], 1).to(dtype).flatten())
        sums = elementwise(f"add.{kind}x2 $0, $1, $1;", torch.int32, pairs)
        same_floats(sums.view(dtype), 2 * pairs.view(dtype))
    x = torch.tensor(NUMBERS)
    got = elementwise("cvt.rni.s32.f32 $0, $1;", torch.int32, x).tolist()
    assert got == [0, 0, 1, -2, 4, 0, 257, 70000, -(2**31), 2**31 - 1, 0]
    got = elementwise("cvt.rzi.s8.f32 $0, $1;", torch.int32, x).tolist()
    assert got == [0, 0, 1, -2, 3, 0, 127, 127, -128, 127, 0]
    same_floats(elementwise("cvt.rmi.f32.f32 $0, $1;", x.dtype, x), x.floor())
    integers = tensor(edges("s64"), "s64")
    same_floats(elementwise("cvt.rn.f32.s64 $0, $1;", x.dtype, integers), integers.float())


@triton.jit
def _constraints(out):
    index = tl.arange(0, 4)
    tl.store(out + index, asm("@$2 add.s32 $0, $1, 10;", "=&r,0,b,~{memory}", (index, index > 1)))
    low, high = asm(
        "mov.b64 {$0, $1}, $2;", "=r, =f, d", (tl.full([], 1, tl.float64),), (tl.int32, tl.float32)
    )
    tl.store(out + 4, low)
    tl.store(out + 5, (high * 8).to(tl.int32))


def check_constraints_and_pack():
    out = torch.full((6,), -1, dtype=torch.int32)
    _constraints[(1,)](out)
    assert out.tolist() == [0, 1, 12, 13, 0, 15]
    words, data = torch.zeros(4, dtype=torch.int32), torch.arange(512).to(torch.uint8)
    wanted = (data & 15) + (data >> 4)
    small_blocks[(1,)](words.data_ptr() + 4 * torch.arange(4), data.view(torch.int8), 0)
    assert torch.equal(data, wanted)
    assert words.tolist() == [1] * 4


@triton.jit
def _special(out):
    cuda.gdc_wait()
    began = cuda.globaltimer()
    asm("nanosleep.u32 100;", "=r", ())
    text: tl.constexpr = (
        "mov.u32 $0, %ctaid.x; mov.u32 $1, %ctaid.y; mov.u32 $2, %nctaid.x; mov.u32 $3, %ntid.x;"
    )
    x, y, width, threads = asm(text, "=r,=r,=r,=r", (), (tl.int32,) * 4)
    tl.store(out + y * width + x, (threads + cuda.smid()) * (cuda.globaltimer() > began))
    cuda.gdc_launch_dependents()


def check_special_registers():
    out = torch.zeros(6, dtype=torch.int32)
    for options, threads in [({}, 128), ({"num_warps": 8}, 256)]:
        _special[(3, 2)](out, **options)
        assert out.tolist() == list(range(threads, threads + 6))


def check_the_rest_is_refused():
    word, at = torch.zeros(2, dtype=torch.int64), site("asm", asm)
    for text, message in {
        "{.reg .b32 r; shfl.sync.idx.b32 r, r, 0, 31, -1;}": f"shfl.sync.idx.b32 at {at} .* shfl",
        "bra over; cp.async.wait_all; over:": f"cp.async.wait_all at {at} cannot be interpreted",
        "ld.shared.b64 $0, [$1];": f"ld.shared.b64 at {at} .* not know .shared",
        "{.reg .s32 r; add.sat.s32 r, r, r;}": r"not know \.sat",
        "{.reg .f32 r; cvt.rz.f32.s64 r, $1;}": r"not know \.rz",
        "{.reg .b32 r; mov.u32 r, %clusterid.x;}": "not know %clusterid.x",
        "{.reg .b128 r; atom.exch.b128 r, [$1], r;}": r"not know atom with \.b128",
        "{.shared .b32 word;}": f"at {at} cannot be interpreted at .shared",
        "mov.b64 $0, $2; // wrong": r"\$2, and the snippet has no such register",
        "{.reg .b64 r<2>; mov.b64 $0, r2;} // wrong": "r2, and the snippet has no such register",
        "ld.release.sys.b64 $0, [$1]; // wrong": r"not know \.release",
        "ld.acquire.b64 $0, [$1]; // wrong": r"needs one of \.cta",
        "ld.v2.b64 $0, [$1]; // wrong": "needs 2 registers, but has 1",
        "add.u64 $0, $1; // wrong": "has 2 operands, but takes 3",
        "{ inner: } bra inner; // wrong": "names no label",
        "mov.b64 $0, 1 // wrong": "ends before the ;",
        "{ // wrong": "not closed",
    }.items():
        with refused(message):
            once(text, word)
    with refused("constraints for 2 inputs, but with pack=1 it has 1"):
        _miscounted[(1,)]()
    with refused("writes memory, but is_pure=True"):
        _not_pure[(1,)](word)
    assert once("{.reg .pred p; setp.eq.u64 p, $1, 0; @p trap; mov.b64 $0, 3;}", word) == 3
    with pytest.raises(SymmemError, match=f"at {at} ran trap"):
        once("trap;", word)


@triton.jit
def _not_pure(word):
    tl.inline_asm_elementwise("st.b32 [$1], 1;", "=r,l", [word], tl.int32, True, 1)


@triton.jit
def _miscounted():
    asm("add.u32 $0, $1, $2;", "=r,r,r", (1,))

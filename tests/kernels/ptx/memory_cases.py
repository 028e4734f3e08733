"""Loads, stores and atomics within one rank."""

import itertools

import torch
import triton
import triton.language as tl

import symmem

from .common import asm, elementwise, once, refused, site, swap_when, thread

LOADS = [
    "",
    ".weak",
    ".volatile",
    ".relaxed.cta",
    ".acquire.cluster",
    ".acquire.gpu",
    ".mmio.relaxed.sys",
]
STORES = [each.replace("acquire", "release") for each in LOADS]


def check_every_order_and_width():
    forms = [
        (".b64", "r0"),
        (".v2.f64", "{r0, r1}"),
        (".b128", "wide"),
        (".v4.u16", "{r0, r1, r2, r3}"),
    ]
    forms += [(".u8", "r0"), (".v2.s8", "{r0, r1}"), (".v4.b32", "{r0, r1, r2, r3}")]
    for (load, store), ((form, registers), nbytes) in itertools.product(
        zip(LOADS, STORES, strict=True), zip(forms, (8, 16, 16, 8, 1, 2, 16), strict=True)
    ):
        if "mmio" in load and registers != "r0":
            continue
        data = torch.arange(100, 148, dtype=torch.uint8)
        wanted = data.clone()
        wanted[16 : 16 + nbytes] = data[:nbytes]
        once(
            f"""{{
                .reg .b64 r<4>; .reg .b128 wide;
                ld{load}.global{form} {registers}, [$1 + -16];
                st{store}.global{form} [$1], {registers};
            }}""",
            data[16:],
        )
        assert torch.equal(data, wanted), (load, form)


def check_a_vector_of_32_bytes():
    data, vector = torch.arange(8), "{r0, r1, r2, r3}"
    text = f"ld.v4.b64 {vector}, [$1]; st.v4.b64 [$1+32], {vector};"
    once(f"{{.reg .b64 r<4>; {text}}} // wrong before sm_100", data)
    assert data.tolist() == [0, 1, 2, 3] * 2


def check_extension_hints_and_fences():
    data = torch.tensor([-2, 5], dtype=torch.int8)
    assert once("ld.global.nc.L1::no_allocate.L2::128B.s8 $0, [$1];", data) == -2
    assert once("ld.cv.u8 $0, [$1];", data) == 254
    assert once("cvta.to.global.u64 $0, $1; ld.global.cg.u8 $0, [$0+1];", data) == 5
    assert once("mov.b64 $0, $1;", data) == data.data_ptr()
    orders = itertools.product(
        ("", ".sc", ".acq_rel", ".acquire", ".release"), ("cta", "cluster", "gpu", "sys")
    )
    fences = " ".join(f"fence{order}.{scope};" for order, scope in orders)
    once(f"{fences} membar.cta; membar.gl; membar.sys; fence.proxy.alias; st.wt.b8 [$1], 9;", data)
    assert data.tolist() == [9, 5]


def atomic(text, words, *operands):
    """Each lane updates a word of its own. Returns what the lanes got."""
    count = len(words)
    addresses = words.data_ptr() + words.itemsize * torch.arange(128).clamp(max=count)
    padded = [torch.cat([each, each[:1].expand(128 - count)]) for each in operands]
    text = f"{{.reg .pred p; setp.lt.u64 p, $1, {words.data_ptr() + words.nbytes}; @p {text}}}"
    return elementwise(text, words.dtype, addresses, *padded)[:count]


def check_atomics_on_integers():
    olds, operands = [0, 5, -3, 7, 9], [4, 5, 2, -1, 3]
    for (name, wanted), how in zip(
        {
            "add.s32": [4, 10, -1, 6, 12],
            "add.u64": [4, 10, -1, 6, 12],
            "min.s32": [0, 5, -3, -1, 3],
            "min.u32": [0, 5, 2, 7, 3],
            "max.s64": [4, 5, 2, 7, 9],
            "max.u64": [4, 5, -3, -1, 9],
            "and.b32": [0, 5, 0, 7, 1],
            "or.b64": [4, 5, -1, -1, 11],
            "xor.b32": [4, 0, -1, -8, 10],
            "inc.u32": [1, 0, 0, 8, 0],
            "dec.u32": [4, 4, 2, 6, 3],
            "exch.b64": operands,
        }.items(),
        itertools.cycle(["", ".relaxed.cta", ".release.sys", ".cluster", ".global.gpu"]),
    ):
        dtype = torch.int32 if name.endswith("32") else torch.int64
        words, given = torch.tensor(olds, dtype=dtype), torch.tensor(operands, dtype=dtype)
        assert atomic(f"atom{how}.{name} $0, [$1], $2;", words, given).tolist() == olds
        assert words.tolist() == wanted, name
        if name != "exch.b64":
            atomic(f"red{how}.{name} [$1], $2;", words := torch.tensor(olds, dtype=dtype), given)
            assert words.tolist() == wanted, name
    for dtype, order in {
        torch.int16: "acquire",
        torch.int32: "acq_rel",
        torch.int64: "release",
    }.items():
        words, given = torch.tensor(olds, dtype=dtype), torch.tensor(operands, dtype=dtype)
        text = f"atom.{order}.sys.cas.b{8 * dtype.itemsize} $0, [$1], $2, -8;"
        assert atomic(text, words, given).tolist() == olds
        assert words.tolist() == [0, -8, -3, 7, 9]


def check_atomics_on_floats():
    for kind, dtype, bits in [
        ("noftz.f16", torch.float16, torch.int16),
        ("noftz.bf16", torch.bfloat16, torch.int16),
        ("noftz.bf16x2", torch.bfloat16, torch.int32),
        ("f32", torch.float32, torch.int32),
        ("f64", torch.float64, torch.int64),
    ]:
        olds, addends = (
            torch.linspace(-3, 300, 8, dtype=dtype),
            torch.linspace(0.1, 2, 8, dtype=dtype),
        )
        words = olds.clone()
        got = atomic(f"atom.add.{kind} $0, [$1], $2;", words.view(bits), addends.view(bits))
        assert torch.equal(got.view(dtype), olds)
        assert torch.equal(words, olds + addends), kind
    words = torch.tensor([1e-40, 1, 2, 3])
    once("red.global.add.v4.f32 [$1], {0f00000001, 1.0, 2.0, 0.5};", words)
    assert words.tolist() == [0, 2, 4, 3.5]
    halves = torch.tensor([0, 1, 2, 3], dtype=torch.float16)
    text = """{
        .reg .b32 a, b, c;
        mov.b32 a, 0x3e003e00;
        atom.global.max.noftz.v2.f16x2 {b, c}, [$1], {a, a};
        mov.b64 $0, {b, c};
    }"""
    assert once(text, halves) == torch.arange(4).half().view(torch.int64).item()
    assert halves.tolist() == [1.5, 1.5, 2, 3]


@triton.jit
def _tickets(counter, out):
    tl.store(
        out + tl.arange(0, 256),
        asm("atom.add.u32 $0, [$1], 1;", "=r,l", (counter + tl.zeros([256], tl.int32),)),
    )


def check_lanes_on_one_word_take_turns():
    counter, out = torch.zeros(1, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
    _tickets[(1,)](counter, out)
    assert sorted(out.tolist()) == list(range(256))
    assert counter.item() == 256


@triton.jit
def _moved(data, by):
    moved = asm("mad.wide.s32 $0, $2, 4, $1;", "=l,l,r", (data, by), data.dtype)
    tl.store(moved, 1)


def check_bounds():
    data, neighbour = symmem.zeros(8, dtype=torch.int32), symmem.zeros(8, dtype=torch.int32)
    at, gap = site("asm", asm), neighbour.data_ptr() - data.data_ptr()
    for pointer in (data, data.data_ptr()):
        once("st.v4.b32 [$1+16], {1, 2, 3, 4};", pointer)
        with refused(f"st.v2.b32 at {at} reaches bytes 32 to 40 of the tensor allocated at"):
            once("st.v2.b32 [$1+32], {1, 2};", pointer)
        with refused(f"red.add.u32 at {at} reaches bytes {gap} to {gap + 4} "):
            once(f"add.s64 $0, $1, {gap}; red.add.u32 [$0], 1;", pointer)
        with refused(f"ld.v2.b64 at {at} is misaligned: an address is 8 past a multiple of 16"):
            once("ld.v2.b64 {$0, _}, [$1+8];", pointer)
    _moved[(1,)](data, 2)
    with refused(f"tl.store at .* reaches bytes {gap} to {gap + 4} "):
        _moved[(1,)](data, gap // 4)
    with refused("address 0x0, which is in no"):
        once("mov.b64 $0, 0; ld.b64 $0, [$0];", data)
    assert data.tolist() == [0, 0, 1, 0, 1, 2, 3, 4]
    assert not neighbour.any()


@triton.jit
def _relay(flags):
    """Each program waits for the next one, which starts later."""
    me = tl.program_id(0)
    if thread() == 0:
        if me + 1 < tl.num_programs(0):
            swap_when(flags + me + 1, 1, 2, "acquire.gpu")
        swap_when(flags + me, 0, 1, "release.gpu")


def check_programs_wait_for_each_other():
    for flags in (torch.zeros(5, dtype=torch.int32), symmem.zeros(5, dtype=torch.int32)):
        _relay[(5,)](flags)
        assert flags.tolist() == [1, 2, 2, 2, 2]


@triton.jit
def _chain(flags):
    """Each lane waits for the next one, which is in the same loop, to leave it."""
    text: tl.constexpr = """{
        .reg .pred waits;
    poll:
        nanosleep.u32 20;
        ld.acquire.gpu.b32 $0, [$1+4];
        setp.eq.b32 waits, $0, 0;
        @waits bra poll;
        add.u32 $0, $0, 1;
        st.release.gpu.b32 [$1], $0;
    }"""
    asm(text, "=r,l", (flags + tl.arange(0, 8),))


def check_lanes_wait_for_each_other():
    flags = torch.tensor([0] * 8 + [1], dtype=torch.int32)
    _chain[(1,)](flags)
    assert flags.tolist() == list(range(9, 0, -1))


@triton.jit
def _store_further(words, distance: tl.constexpr):
    start = words.to(tl.int64)
    address = start
    if thread() == 0:
        address = asm(
            "add.s64 $0, $1, $2; and.b64 $0, $0, -4;", "=l,l,n", (start, distance), tl.int64
        )
    if thread() == 0:
        asm("st.u32 [$1], 1;", "=r,l", (address,))


def check_an_address_keeps_its_base_through_a_constant_a_mask_and_a_branch():
    words, neighbour = symmem.zeros(4, dtype=torch.int32), symmem.zeros(4, dtype=torch.int32)
    _store_further[(1,)](words[2:], -3)
    assert words.tolist() == [0, 1, 0, 0]
    with refused("which has 16"):
        _store_further[(1,)](words, neighbour.data_ptr() - words.data_ptr())


@triton.jit
def _store_rebuilt(words, distance, text: tl.constexpr):
    asm(text + "st.u32 [$0], 1;", "=l,l,l", (words, tl.cast(distance, tl.int64)), tl.int64)


def check_an_address_keeps_its_base_when_it_is_rebuilt():
    words, neighbour = symmem.zeros(4, dtype=torch.int32), symmem.zeros(4, dtype=torch.int32)
    for text in (
        "add.s64 $0, $1, $2; or.b64 $0, $0, 4;",
        "add.s64 $0, $1, $2; xor.b64 $0, $0, 4;",
        "add.s64 $0, $1, $2; shr.u64 $0, $0, 2; add.s64 $0, $0, 1; shl.b64 $0, $0, 2;",
        "add.s64 $0, $1, $2; div.s64 $0, $0, 4; add.s64 $0, $0, 1; mul.lo.s64 $0, 4, $0;",
        "div.u64 $0, $1, 4; add.s64 $0, $0, 1; mad.lo.s64 $0, $0, 4, $2;",
        "mad.lo.s64 $0, $2, 1, $1; add.s64 $0, $0, 4;",
    ):
        _store_rebuilt[(1,)](words.zero_(), 8, text)
        assert words.tolist() == [0, 0, 0, 1], text
        with refused("which has 16"):
            _store_rebuilt[(1,)](words, neighbour.data_ptr() - words.data_ptr(), text)

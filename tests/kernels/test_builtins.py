"""What Triton's interpreter cannot run by itself: builtins imported by name, and libdevice."""

import torch

from .support import interpret, raises

X = torch.tensor([0.1, 0.25, 0.5, 0.75, 0.9, -0.3, -0.5, 0.0])
Y = torch.tensor([1.5, 2.5, -2.5, 3.0, -1.0, 2.0, 0.3, 7.0])
AS_IN_TORCH = """floor ceil trunc sqrt rsqrt abs exp exp2 expm1 log log2 log10 log1p sin cos tan
    sinh cosh tanh asin acos atan asinh acosh atanh erf erfc erfinv lgamma isnan isinf signbit"""
OF_ONE = {
    **{name: getattr(torch, name) for name in AS_IN_TORCH.split()},
    **dict.fromkeys(["rint", "llrint", "nearbyint"], torch.round),
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "rcp_rn": torch.reciprocal,
    "sqrt_rn": torch.sqrt,
    "normcdf": torch.special.ndtr,
}
OF_TWO = {
    **{name: getattr(torch, name) for name in ("pow", "atan2", "hypot", "fmod", "copysign")},
    **{f"{name}_rn": getattr(torch, name) for name in ("add", "sub", "mul", "div")},
}


def check_libdevice(apply, libdevice):
    def run(name, *operands, dtype=torch.float64):
        out = torch.zeros(8, dtype=dtype)
        apply[(1,)](getattr(libdevice, name), out, *operands)
        return out

    for dtype in (torch.float32, torch.float64):
        x, y = X.to(dtype), Y.to(dtype)
        cases = [(name, each, (z,)) for name, each in OF_ONE.items() for z in (x, y)]
        cases += [(name, each, (x, y)) for name, each in OF_TWO.items()]
        for name, reference, operands in cases:
            got, expected = run(name, *operands, dtype=dtype), reference(*operands).to(dtype)
            torch.testing.assert_close(got, expected, equal_nan=True, msg=f"{name}: {got}")
    torch.testing.assert_close(run("fast_expf", X).float(), X.exp())
    torch.testing.assert_close(run("fast_dividef", X, Y).float(), X / Y)
    assert run("float2int_rd", Y * 1e9).tolist() == [
        *(1.5e9, 2**31 - 1, -(2**31), 2**31 - 1, -1e9, 2e9, 3e8, 2**31 - 1)
    ]
    assert run("float_as_int", Y).tolist() == Y.view(torch.int32).tolist()
    bits = torch.tensor([0, 1, 2, 3, 8, 255, -1, -2], dtype=torch.int32)
    assert run("popc", bits).tolist() == [0, 1, 1, 2, 1, 8, 32, 31]
    assert run("clz", bits.long()).tolist() == [64, 63, 62, 62, 60, 56, 0, 0]
    assert run("ffs", bits).tolist() == [0, 1, 2, 1, 4, 1, 1, 2]
    with raises(Exception, "__nv_fadd_rz cannot be interpreted"):
        run("add_rz", X, Y)


def test_builtins_work_under_any_name():
    def body(rank):
        from triton.language.extra import cuda, libdevice

        import symmem.triton  # noqa: F401

        from . import by_name

        out = torch.zeros(8)
        by_name.inverse_roots[(1,)](out, Y.abs())
        torch.testing.assert_close(out, Y.abs().rsqrt())
        by_name.apply[(1,)](cuda.libdevice.tanh, out, Y)
        torch.testing.assert_close(out, Y.tanh())
        check_libdevice(by_name.apply, libdevice)
        by_name.between_dependencies[(1,)](out, launch_pdl=True)
        assert out[0] == 1

    interpret(body, 1, backend=None)

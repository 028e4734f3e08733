"""Gives a kernel's scalars the types that they have on a GPU.

A Python number takes the type of the block that it meets, so ``x * 0.1`` stays in bfloat16. On a
GPU that is true only of constants: with an argument or a loop's counter in its place, the product
is a float32. Triton's interpreter leaves those as Python numbers.
"""

import ast
import builtins
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl

from .. import callees, compat, trees
from ..compat import Method
from . import formats


class _Annotated(float):
    """An argument whose parameter names its type. The launch's hooks still see a float."""

    dtype: tl.dtype


def annotate(
    function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The launch's arguments, with a mark on those that are annotated as floats."""
    positional, named = list(args), dict(kwargs)
    for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        dtype = compat.float_named_by(parameter.annotation)
        given = args[index] if index < len(args) else kwargs.get(name, parameter.default)
        if dtype is None or not isinstance(given, int | float):
            continue
        marked = _Annotated(given)
        marked.dtype = dtype
        if index < len(args):
            positional[index] = marked
        else:
            named[name] = marked
    return tuple(positional), named


@np.errstate(over="ignore")
def to_kernel_value(usual: Method, argument: object) -> Any:
    if not isinstance(argument, float):
        return usual(argument)
    dtype = argument.dtype if isinstance(argument, _Annotated) else tl.float32
    if dtype.is_bf16():  # Triton's launcher keeps the top half of a float32.
        data = formats.encode(np.array([argument], np.float32), dtype, toward_zero=True)
    else:
        data = formats.encode(np.array([argument]), dtype)
    return compat.tensor_of(data, dtype)


def _with_constant_first(usual: Method, constant: tl.constexpr, other: object) -> Any:
    """A constant and a tensor give a tensor, which the interpreter would take for a constant."""
    result = usual(constant, other)
    return result.value if isinstance(other, tl.tensor) else result


_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift")
_OPERATORS_OF_LOGIC = ("and", "or", "xor", "lt", "le", "gt", "ge", "eq", "ne")
CONSTANT_OVERRIDES: dict[str, Method] = {
    f"__{name}__": _with_constant_first for name in (*_OPERATORS, *_OPERATORS_OF_LOGIC)
}


def _counters(function: Callable[..., range], *args: Any, **options: Any) -> Iterator[tl.tensor]:
    """A loop's counter has the widest type among its bounds and its step."""
    bounds = [*args, options.get("step")]
    dtype = compat.common_integer_type([each for each in bounds if each is not None])
    return (tl.full([], each, dtype) for each in callees.resolve(function)(*args, **options))


def _extreme(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Python's min and max would pick one whole block, and keep or drop a NaN by its place."""
    is_pythons = function is builtins.min or function is builtins.max
    if not is_pythons or not any(isinstance(each, tl.tensor) for each in args):
        return function(*args, **options)
    pairwise = tl.minimum if function is builtins.min else tl.maximum
    return functools.reduce(functools.partial(pairwise, **options), args)


def _with_float_tensors(value: Any) -> Any:
    """An assignment makes tensors of the floats in a tuple too. Its integers may be a shape."""
    if isinstance(value, tuple | list):
        values = [_with_float_tensors(each) for each in value]
        return values if isinstance(value, list) else compat.tuple_like(value, values)
    number = value.value if isinstance(value, tl.constexpr) else value
    return compat.tensor_if_number(number) if isinstance(number, float) else value


#: A rewritten kernel calls these by name.
GLOBALS: dict[str, Callable[..., Any]] = {
    "symmem_counters": _counters,
    "symmem_extreme": _extreme,
    "symmem_floats": _with_float_tensors,
    "symmem_tensor": compat.tensor_if_number,
}


def rewrite(tree: ast.AST) -> None:
    nodes = list(ast.walk(tree))
    # These are declared with ``name: tl.constexpr``, which may come before the assignment.
    constants = {
        ast.unparse(node.target)
        for node in nodes
        if isinstance(node, ast.AnnAssign) and _is_annotated(node, "constexpr")
    }
    for node in nodes:
        match node:
            case ast.For(
                iter=ast.Call(func=ast.Name("range") | ast.Attribute(attr="range")) as call
            ):
                _call_through("symmem_counters", call)
            case ast.Call(func=ast.Name("min" | "max")):
                _call_through("symmem_extreme", node)
            case ast.AnnAssign(value=ast.expr() as value) if _is_annotated(node, "float"):
                node.value = trees.call("symmem_floats", value)
            case ast.Assign([target]) if constants.isdisjoint(trees.names_in(ast.Store, target)):
                if isinstance(target, ast.Tuple) and isinstance(values := node.value, ast.Tuple):
                    values.elts = [
                        each if isinstance(each, ast.Starred) else trees.call("symmem_tensor", each)
                        for each in values.elts
                    ]
                node.value = trees.call("symmem_floats", node.value)


def _is_annotated(node: ast.AnnAssign, word: str) -> bool:
    return word in ast.unparse(node.annotation)


def _call_through(name: str, call: ast.Call) -> None:
    call.args.insert(0, call.func)
    call.func = ast.Name(name, ast.Load())

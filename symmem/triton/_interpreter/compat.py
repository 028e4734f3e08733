"""Every part of Triton's interpreter that symmem relies on. No other module uses one."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime import interpreter

from ..._base.errors import BackendUnavailableError

Addresses = NDArray[np.uint64]

try:
    InterpreterError: type[Exception] = interpreter.InterpreterError
    _builder = interpreter.interpreter_builder
    _Handle = interpreter.TensorHandle
    _patch_language = interpreter._patch_lang
    #: Makes a launch's argument what the kernel sees.
    to_kernel_value: Callable[[object], Any] = interpreter._implicit_cvt
    #: A tuple, or a named one, with other contents.
    tuple_like: Callable[[tuple[Any, ...], list[Any]], Any] = interpreter._tuple_create
except AttributeError as error:
    raise BackendUnavailableError(
        f"symmem.triton is written for Triton 3.6 to 3.8, but this is {triton.__version__}: {error}"
    ) from error


def array_of(value: tl.tensor) -> NDArray[Any]:
    return np.asarray(value.handle.data)


def tensor_of(array: NDArray[Any], kind: tl.dtype) -> tl.tensor:
    """A scalar is an array of one element."""
    return tl.tensor(_Handle(array, kind.scalar), kind)


def function_of(kernel: Any) -> tuple[Callable[..., object], list[str]]:
    """The Python function that one program runs, and its ``constexpr`` parameters."""
    function = kernel.rewrite()
    return function, interpreter.GridExecutor(function, kernel.arg_names, None).constexprs


def is_launch_option(name: str) -> bool:
    """Such as ``num_warps``, which only a GPU needs."""
    return name in {each.name for each in dataclasses.fields(CUDAOptions)}


def set_program(index: tuple[int, ...]) -> None:
    _builder.set_grid_idx(*index)


class Operation(NamedTuple):
    """A load, a store or an atomic."""

    verb: str
    itemsize: int
    stores: bool
    #: An atomic's memory order. A volatile load is a relaxed one, and a plain access has none.
    order: str | None


class Accesses(Protocol):
    def to_real(self, pointers: Addresses) -> Addresses:
        """For a cast to an integer."""

    def perform(
        self,
        operation: Operation,
        pointers: Addresses,
        mask: NDArray[np.bool_] | None,
        run: Callable[[Addresses], NDArray[Any] | None],
    ) -> None:
        """``run`` takes the addresses to use, and returns what it read."""


#: The builder's methods through which all loads, stores and atomics go.
_VERBS = {
    "create_masked_load": "tl.load",
    "create_masked_store": "tl.store",
    "create_atomic_cas": "tl.atomic_cas",
    "create_atomic_rmw": "an atomic",
}


def _add_halves(ptr: Any, val: Any, mask: Any, sem: Any, scope: Any, **_: Any) -> Any:
    """Triton adds float16 under a lock, which other processes do not take."""
    compare_and_swap = type(_builder).create_atomic_cas
    olds = np.zeros(ptr.data.shape, np.float16)
    for at in np.flatnonzero(mask.data):
        word, found, expected = (
            _Handle(ptr.data.flat[at : at + 1], ptr.dtype),
            np.zeros(1, np.uint16),
            None,
        )
        while expected is None or found[0] != expected[0]:
            expected = found
            total = (expected.view(np.float16) + val.data.flat[at]).view(np.uint16)
            operands = (_Handle(each, tl.uint16) for each in (expected, total))
            found = compare_and_swap(_builder, word, *operands, sem, scope).data
        olds.flat[at] = found.view(np.float16)[0]
    return _Handle(olds, tl.float16)


def _operation(name: str, itemsize: int, arguments: dict[str, Any]) -> Operation:
    order = "relaxed" if arguments.get("is_volatile") else None
    if "sem" in arguments:
        order = arguments["sem"].name.lower()
    return Operation(_VERBS[name], itemsize, "load" not in name, order)


def _intercepted(name: str, accesses: Accesses) -> Callable[..., Any]:
    method = getattr(_builder, name)
    parameters = list(inspect.signature(method).parameters)
    target = "ptrs" if "ptrs" in parameters else "ptr"

    def access(*given: Any, **named: Any) -> Any:
        named.update(zip(parameters, given, strict=False))
        pointers, mask = named[target], named.get("mask")
        element = pointers.get_element_ty()
        adds_halves = "rmwOp" in named and named["rmwOp"].name == "FADD" and element.is_fp16()
        result = None

        def run(real: Addresses) -> NDArray[Any] | None:
            nonlocal result
            named[target] = _Handle(real, pointers.dtype)
            result = (_add_halves if adds_halves else method)(**named)
            return None if result is None else np.asarray(result.data)

        operation = _operation(name, max(element.primitive_bitwidth // 8, 1), named)
        accesses.perform(operation, pointers.data, None if mask is None else mask.data, run)
        return result

    return access


@contextlib.contextmanager
def interpreting(grid: tuple[int, ...], accesses: Accesses) -> Iterator[None]:
    """Meanwhile ``triton.language`` runs on NumPy, in the whole process."""
    to_integer = _builder.create_ptr_to_int
    hooks = {name: _intercepted(name, accesses) for name in _VERBS}
    hooks["create_ptr_to_int"] = lambda pointers, kind: to_integer(
        _Handle(accesses.to_real(pointers.data), pointers.dtype), kind
    )
    # A kernel that only calls NVSHMEM need not import triton.language, but Triton looks for it.
    patches = _patch_language(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    vars(_builder).update(hooks)
    try:
        _builder.set_grid_dim(*grid)
        yield
    finally:
        for name in hooks:
            delattr(_builder, name)
        patches.restore()

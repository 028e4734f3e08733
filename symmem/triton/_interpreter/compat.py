"""Every part of Triton's interpreter that symmem relies on.

No other module uses one, except that some name the methods that they override.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

from ..._base.errors import BackendUnavailableError
from ..._runtime.observers import Instruction

Addresses = NDArray[np.uint64]
Method = Callable[..., Any]

NEWEST = "3.9"
#: Whether the compiler puts a barrier of the program's threads beside each atomic with an order.
ORDERS_AT_A_BARRIER = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


@contextlib.contextmanager
def naming_the_version() -> Iterator[None]:
    """Names Triton's version in the error if the code inside needs a part that it has dropped."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise BackendUnavailableError(
            f"symmem.triton is written for Triton 3.6 to {NEWEST}, but this is "
            f"{triton.__version__}: {error}"
        ) from error


with naming_the_version():
    from triton.backends.nvidia.compiler import CUDAOptions
    from triton.runtime.jit import _normalize_ty

    InterpreterError: type[Exception] = interpreter.InterpreterError
    DEFAULT_WARPS: int = CUDAOptions.num_warps
    _builder = interpreter.interpreter_builder
    #: A block or a scalar as the builder has it: an array in ``data``, and Triton's ``dtype``.
    Value: TypeAlias = interpreter.TensorHandle
    _semantic = interpreter.interpreter_semantic
    _native = interpreter._interpreter
    #: The type of the array in which the interpreter keeps a value.
    numpy_type: Callable[[tl.dtype], np.dtype[Any]] = interpreter._get_np_dtype
    _patch_language = interpreter._patch_lang
    #: This makes a tuple, or a named one, of the same class with other contents.
    tuple_like: Callable[[tuple[Any, ...], list[Any]], Any] = interpreter._tuple_create


def array_of(value: tl.tensor) -> NDArray[Any]:
    return np.asarray(value.handle.data)


def tensor_of(array: NDArray[Any], kind: tl.dtype) -> tl.tensor:
    """Wraps an array as a kernel's value. A scalar is an array of one element."""
    return tl.tensor(Value(array, kind.scalar), kind)


def to_kernel_value(argument: object) -> Any:
    """Makes a launch's argument what the kernel sees."""
    return interpreter._implicit_cvt(argument)


def tensor_if_number(value: object) -> Any:
    return _semantic.to_tensor(value, False)


def cast(value: object, dtype: tl.dtype) -> tl.tensor:
    return _semantic.cast(_semantic.to_tensor(value), dtype)


def common_integer_type(values: list[object]) -> tl.dtype:
    """The type that holds each of them, and an int32."""
    dtypes = (_semantic.to_tensor(each).dtype for each in values)
    return functools.reduce(_semantic.integer_promote_impl, dtypes, tl.int32)


def pointers_and_mask(source: Any, where: Any) -> tuple[Value, NDArray[np.bool_]]:
    """What a descriptor or a block pointer reaches. Before Triton 3.9, its mask is a bare array."""
    pointers, mask = source.materialize_pointers(where)
    return pointers, mask.data if type(mask) is Value else mask


def float_named_by(annotation: object) -> tl.dtype | None:
    name = _normalize_ty(annotation)
    return tl.str_to_ty(name, None) if name in tl.dtype.STANDARD_FP_TYPES else None


def width_of(dtype: tl.dtype) -> int:
    return 64 if dtype.is_ptr() else int(dtype.primitive_bitwidth)


def shape_of(kind: tl.dtype) -> list[int]:
    """A scalar's is empty."""
    return [int(each) for each in kind.shape] if kind.is_block() else []


def override_memory(load: Method, store: Method) -> None:
    """Replaces the native functions through which the builder loads and stores."""
    _native.load, _native.store = load, store


def compare_and_swap(words: Addresses, expected: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    """It takes real addresses, and is a step of another access, so ``Accesses`` does not see it."""
    order = _native.MEM_SEMANTIC.ACQUIRE_RELEASE
    return np.asarray(_native.atomic_cas(words, expected, new, order))


def function_of(kernel: Any) -> tuple[Callable[..., object], list[str]]:
    """The Python function that one program runs, and its ``constexpr`` parameters."""
    function = kernel.rewrite()
    return function, interpreter.GridExecutor(function, kernel.arg_names, None).constexprs


def is_launch_option(name: str) -> bool:
    """Whether the name is an option such as ``num_warps``, which only a GPU needs."""
    return name in {each.name for each in dataclasses.fields(CUDAOptions)}


def set_program(index: tuple[int, ...]) -> None:
    _builder.set_grid_idx(*index)


class MemoryOp(NamedTuple):
    """A load, a store or an atomic."""

    verb: str
    itemsize: int
    stores: bool
    #: A strong access's memory order: "relaxed", "acquire", "release" or "acquire_release". A
    #: volatile access is a relaxed one, and a plain access has none.
    order: str | None
    #: A strong access's scope: "cta", "cluster", "gpu" or "sys". A volatile access has "sys".
    scope: str = "sys"
    #: How a strong access treats its word. A plain access ignores this.
    instruction: Instruction = "ld"
    is_float: bool = False
    #: Whether it releases or acquires, other than as an update does by Triton's default.
    asks_for_order: bool = False
    #: The operands of a strong write.
    written: NDArray[Any] | None = None

    def asking_for_order(self, *, of_floats: bool) -> "MemoryOp":
        """Floats that are added up are data, whatever order is asked for."""
        return self._replace(asks_for_order=not (of_floats and self.instruction in ("red", "atom")))


class Accesses(Protocol):
    def to_integers(self, pointers: Value, dtype: tl.dtype) -> Value:
        """Casts pointers to integers."""

    def to_pointers(self, integers: Value, dtype: tl.dtype) -> Value:
        """Casts integers to pointers."""

    def perform(
        self,
        operation: MemoryOp,
        pointers: Addresses,
        mask: NDArray[np.bool_] | None,
        run: Callable[[Addresses], NDArray[Any] | None],
    ) -> None:
        """Makes an access through ``run``, which takes real addresses and returns what it read."""


#: The builder's methods through which all accesses go, except for those in ``atomics``.
VERBS = {
    "create_masked_load": "tl.load",
    "create_masked_store": "tl.store",
    "create_atomic_cas": "tl.atomic_cas",
    "create_atomic_rmw": "an atomic",
}
_SCOPES = {"CTA": "cta", "GPU": "gpu", "SYSTEM": "sys"}


def _plain_operation(verb: str, pointers: Value, *, stores: bool) -> MemoryOp:
    element = pointers.dtype.scalar.element_ty
    itemsize = max(width_of(element) // 8, 1)
    return MemoryOp(verb, itemsize, stores, None, is_float=element.is_floating())


def strong_operation(
    verb: str, instruction: Instruction, pointers: Value, sem: Any, scope: Any
) -> MemoryOp:
    """``sem`` and ``scope`` are those that the builder is given."""
    operation = _plain_operation(verb, pointers, stores=instruction != "ld")._replace(
        order=sem.name.lower(), scope=_SCOPES[scope.name], instruction=instruction
    )
    if sem.name in ("RELEASE", "ACQUIRE"):
        return operation.asking_for_order(of_floats=operation.is_float)
    return operation


def _operation(name: str, pointers: Value, arguments: dict[str, Any]) -> MemoryOp:
    if "sem" not in arguments:
        operation = _plain_operation(VERBS[name], pointers, stores="store" in name)
        return operation._replace(order="relaxed") if arguments.get("is_volatile") else operation
    instruction: Instruction = "cas"
    if "rmwOp" in arguments:
        instruction = "exch" if arguments["rmwOp"].name == "XCHG" else "atom"
    sem, scope = arguments["sem"], arguments["scope"]
    operation = strong_operation(VERBS[name], instruction, pointers, sem, scope)
    written, mask = arguments["val"].data, arguments.get("mask")
    return operation._replace(
        written=written if mask is None or mask.data.shape != written.shape else written[mask.data],
    )


def _intercepted(name: str, accesses: Accesses) -> Callable[..., Any]:
    method = getattr(_builder, name)
    parameters = list(inspect.signature(method).parameters)
    target = "ptrs" if "ptrs" in parameters else "ptr"

    def access(*given: Any, **named: Any) -> Any:
        named.update(zip(parameters, given, strict=False))
        pointers, mask = named[target], named.get("mask")
        element = pointers.dtype.scalar.element_ty
        if element.is_ptr() and "value" in named:  # Memory holds real addresses, with no tags.
            named["value"] = accesses.to_integers(named["value"], tl.uint64)
        result = None

        def run(real: Addresses) -> NDArray[Any] | None:
            nonlocal result
            named[target] = Value(real, pointers.dtype)
            result = method(**named)
            return None if result is None else np.asarray(result.data)

        operation = _operation(name, pointers, named)
        accesses.perform(operation, pointers.data, None if mask is None else mask.data, run)
        return result

    return access


@contextlib.contextmanager
def interpreting(grid: tuple[int, ...], num_warps: int, accesses: Accesses) -> Iterator[None]:
    """Makes ``triton.language`` run on NumPy meanwhile, in the whole process."""
    hooks = {name: _intercepted(name, accesses) for name in VERBS}
    hooks["create_ptr_to_int"] = lambda value, kind: accesses.to_integers(value, kind.scalar)
    hooks["create_int_to_ptr"] = lambda value, kind: accesses.to_pointers(value, kind.scalar)
    # A kernel that only calls NVSHMEM need not import triton.language, but Triton looks for it.
    patches = _patch_language(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    vars(_builder).update(hooks)
    try:
        _builder.set_grid_dim(*grid)
        vars(_builder.options)["num_warps"] = num_warps  # tl.extra.cuda.num_threads reads it.
        yield
    finally:
        for name in hooks:
            delattr(_builder, name)
        patches.restore()


def override_launch(launch: Method, benchmark: Method) -> None:
    """Overrides a kernel's ``run``, and the autotuner's timing of one configuration of it."""

    def bench(usual: Method, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernel = tuner.fn
        while isinstance(kernel, triton.KernelInterface) and not is_interpreted(kernel):
            kernel = kernel.fn
        override = is_interpreted(kernel) and tuner._do_bench is None
        return (benchmark if override else _call)(usual, tuner, *args, **kwargs)

    override_methods(interpreter.InterpretedFunction, {"run": launch})
    override_methods(triton.runtime.Autotuner, {"_bench": bench})


def _call(function: Method, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def is_interpreted(kernel: object) -> bool:
    return isinstance(kernel, interpreter.InterpretedFunction)


def with_semantic(builtin: Method) -> Method:
    """Gives one of Triton's builtins what its compiler would, as the interpreter does in ``tl``."""
    return functools.partial(builtin, _semantic=_semantic)


def rewrite_before_calls() -> None:
    """Triton looks for ``tl`` in a called function's module, where rewriting it puts one.

    It does so to patch the language again, which takes a millisecond. ``interpreting`` has done
    that already, and a barrier is made of many small functions.
    """

    def call(usual: Method, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        rewritten = function.rewrite()
        is_patched = "create_masked_load" in vars(_builder)
        return rewritten(*args, **kwargs) if is_patched else usual(function, *args, **kwargs)

    override_methods(interpreter.InterpretedFunction, {"__call__": call})


class FoldOp(Protocol):
    """A reduction or a scan. Only a reduction has ``keep_dims``."""

    axis: Any
    combine_fn: Any
    keep_dims: bool


def _overridden(usual: Any, override: Method) -> Method:
    @functools.wraps(usual)
    def method(*arguments: Any, **options: Any) -> Any:
        return override(usual, *arguments, **options)

    return method


def builder_methods() -> list[str]:
    """The names of those that make values."""
    return [name for name in dir(type(_builder)) if name.startswith("create_")]


def override_builder(overrides: Mapping[str, Method]) -> None:
    """An override is given the usual method first. That is ``None`` if this Triton has none."""
    for name, override in overrides.items():
        usual: Any = getattr(_builder, name, None)
        setattr(type(_builder), name, staticmethod(_overridden(usual, override)))


def override_semantic(overrides: Mapping[str, Method]) -> None:
    """Overrides the layer above the builder, whose tensors say whether they are scalars.

    Triton 3.6 makes an instance for each builtin, so this changes the class.
    """

    def bound(override: Method, usual: Method, semantic: Any, /, *args: Any, **kwargs: Any) -> Any:
        return override(functools.partial(usual, semantic), *args, **kwargs)

    methods = {name: functools.partial(bound, each) for name, each in overrides.items()}
    override_in_kernels(type(_semantic), methods)


def skip_overflow_checks() -> None:
    """Overflow checks take most of integer arithmetic's time, and only ``debug`` uses them."""
    options = _builder.options
    _builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)


def override_methods(owner: type, overrides: Mapping[str, Method]) -> None:
    """An override is given the usual method, and then the instance."""
    for name, override in overrides.items():
        setattr(owner, name, _overridden(getattr(owner, name), override))


def override_folds(reductions: Mapping[str, Method], scans: Mapping[str, Method]) -> None:
    override_methods(interpreter.ReduceOps, reductions)
    override_methods(interpreter.ScanOps, scans)


def override_in_kernels(owner: type, overrides: Mapping[str, Method]) -> None:
    """Overrides methods only while a kernel is interpreted, since the compiler shares the class."""
    ours: weakref.WeakSet[Any] = weakref.WeakSet()

    def patch(usual: Method, tensor: type, scope: Any) -> None:
        usual(tensor, scope)
        for name, override in overrides.items():
            method = vars(owner).get(name)
            if method not in ours:  # Triton patches twice: for tl, and for tl.core.
                ours.add(method := _overridden(method, override))
                scope.set_attr(owner, name, method)

    interpreter._patch_lang_tensor = _overridden(interpreter._patch_lang_tensor, patch)


def override_arguments(prepare: Method, convert: Method) -> None:
    """``prepare`` sees all the arguments of Triton's own launch. ``convert`` then sees each."""

    def launch(usual: Method, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if callable(grid := executor.grid):  # As on a GPU, the grid sees the original arguments.
            known = {name: kwargs[name] for name in executor.arg_names if name in kwargs}
            executor.grid = lambda _: grid(inspect.getcallargs(executor.fn, *args, **known))
        args, kwargs = prepare(executor.fn, args, kwargs)
        return usual(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = _overridden(interpreter.GridExecutor.__call__, launch)
    interpreter._implicit_cvt = _overridden(interpreter._implicit_cvt, convert)


@naming_the_version()
def override_source(rewrite: Callable[[ast.AST], object], names: Mapping[str, object]) -> None:
    """``rewrite`` changes each function's tree before Triton does, and may use those names."""

    usual = interpreter.FunctionRewriter.ast_transformer

    class Transformer(ast.NodeTransformer):
        def visit_Module(self, node: ast.Module) -> Any:
            rewrite(node)
            return usual.visit(node)

    vars(interpreter).update(names)  # Triton copies these globals to each kernel's.
    interpreter.FunctionRewriter.ast_transformer = Transformer()
    interpreter.InterpretedFunction.rewritten_fn.clear()

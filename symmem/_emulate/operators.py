"""The dispatch mode that checks the devices of an operator's operands, and labels its results."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._base import compat as base
from .._base import mode_stack
from .._base.arguments import tensors_in
from .._base.every_thread import ThreadSetting
from .._runtime import streams as checked
from . import (
    card,
    compat,
    compiled,
    memory,
    nccl,
    patches,
    placement,
    products,
    randomness,
    streams,
    symmetric,
    waits,
)
from .card import CPU, HOST
from .placement import Label, label_on, storage_of, thread

#: The first operand decides the device of these operators. The others may be anywhere.
_MIXING = {
    *("copy_", "_foreach_copy_", "is_same_size", "_has_compatible_shallow_copy_type", "is_set_to"),
    *("resize_as_", "_ctc_loss", "_ctc_loss_backward", "ctc_loss", "tensor_split", "to"),
    *("_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("type_as", "view_as", "expand_as", "reshape_as"),
}
#: The host waits for the GPU in these, since it needs a value or the size of the result.
_SYNCHRONIZING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
#: The kernels in these namespaces are torch's or symmem's, and need no labels while they run.
_OWN = ("aten", "c10d", "_c10d_functional", "symm_mem", "symmem", "profiler", "prims")
#: torch's allocator for the CPU says this in a plain ``RuntimeError``.
_NO_MEMORY = "can't allocate memory"

_python_kernels = compat.find("python_kernels")
_key_set = compat.find("key_set")


@dataclasses.dataclass(frozen=True)
class _Operator:
    namespace: str
    name: str
    is_random: bool
    synchronizes: bool
    #: The start of its entries among torch's Python kernels.
    entry: str


@functools.cache
def _describe(func: Any) -> _Operator:
    namespace, _, overload = func.name().partition("::")
    name, tags = overload.partition(".")[0], set(func.tags)
    is_random = torch.Tag.nondeterministic_seeded in tags and "attention" not in name
    synchronizes = bool(tags & _SYNCHRONIZING)
    return _Operator(namespace, name, is_random, synchronizes, f"{namespace}/{overload}/")


class DeviceMode(base.TorchDispatchMode):  # type: ignore[misc]
    """It has no state, so one instance serves all threads."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        is_traced = base.count_dispatch_modes() and base.a_mode_traces()
        has_subclass = any(map(base.dispatches_itself, types))
        if has_subclass and not is_traced:
            return NotImplemented  # A DTensor or the like comes back as the tensors inside it.
        base.resolve_lazy_values()
        if is_traced and (has_subclass or not base.is_making_graph()):
            return func(*args, **kwargs)  # Fake tensors have devices of their own.
        if not isinstance(func, base.OpOverload):
            index = _first_gpu([label_on(storage_of(each)) for each in tensors_in(args)])
            return _labelled(func(*args, **kwargs), [], index, is_guess=True)
        return _run(func, _describe(func), args, kwargs)


_mode = DeviceMode()


def mode_is_on() -> bool:
    return mode_stack.has(_mode)


def _push() -> None:
    if not mode_is_on():
        base.push_dispatch_mode(_mode)


@contextlib.contextmanager
def _with_the_mode() -> Iterator[None]:
    was_on = mode_is_on()
    _push()
    try:
        yield
    finally:
        if not was_on:
            mode_stack.remove(_mode)


def _run(func: Any, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    if operator.name == "set_":  # The tensor takes the other storage's label with the storage.
        return func(*args, **kwargs)
    if operator.name == "lift_fresh":  # torch has just made the tensor from Python's values.
        lifted = _labelled(func(*args, **kwargs), [], HOST, is_guess=True)
        if (label := placement.label_of(lifted)).is_guess:
            label.is_lifted = True
        return lifted
    tensors = list(tensors_in([*args, *kwargs.values()]))
    storages = [storage_of(each) for each in tensors]
    labels = [label_on(each) for each in storages]
    index = thread.target
    if asked := next(filter(_is_a_gpu, (*args, *kwargs.values())), None):
        index = card.index_of(asked)
        if not _python_kernel(operator, card.gpu(asked)):
            args = tuple(CPU if _is_a_gpu(each) else each for each in args)
            kwargs = {name: CPU if _is_a_gpu(each) else each for name, each in kwargs.items()}
    if index is None and operator.name.startswith("_foreach_") and _spans_devices(labels):
        return _run_for_each(func, operator, args, kwargs)
    if index is None:
        index = _common_device(operator, tensors, labels)
    is_guess = index is None
    if index is None:
        in_backward = not tensors and base.backward_pass() != -1
        index = thread.latest if in_backward else _first_gpu(labels)
    else:
        thread.latest = index
    result = _call(func, operator, index, args, kwargs)
    if (awaited := _awaited_gpu(operator, index, labels, args, kwargs)) != HOST:
        streams.current_stream(awaited).synchronize()
    if operator.name == "_pack_padded_sequence":  # Its batch sizes stay on the host.
        return _labelled(result[0], storages, index, is_guess=is_guess), result[1]
    return _labelled(result, storages, index, is_guess=is_guess)


def _is_a_gpu(value: object) -> bool:
    return type(value) is card.Device and value.type == "cuda"


def _awaited_gpu(
    operator: _Operator, index: int, labels: list[Label], args: Any, kwargs: dict[str, Any]
) -> int:
    if operator.namespace == "aten" and operator.name in waits.COPYING:
        return waits.in_copy(operator.name, index, args, kwargs)
    if operator.namespace == "aten" and operator.name in waits.INDEXING:
        return waits.in_indexing(index, args)
    knows_enough = thread.checks_on_device or kwargs.get("output_size") is not None
    return _first_gpu(labels) if operator.synchronizes and not knows_enough else HOST


def _first_gpu(labels: list[Label]) -> int:
    return next((each.index for each in labels if each.index != HOST), HOST)


def _spans_devices(labels: list[Label]) -> bool:
    return len({each.index for each in labels if not each.is_guess}) > 1


def _run_for_each(func: Any, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """The lists of a ``_foreach_`` operator may span devices, if each position keeps to one."""
    indices = []
    for at in range(len(args[0])):
        row = list(tensors_in([each[at] for each in args if isinstance(each, list)]))
        indices.append(_common_device(operator, row, [placement.label_of(each) for each in row]))
    results = func(*args, **kwargs)
    for result, index in zip(results or (), indices, strict=False):
        placement.place(result, HOST if index is None else index)
    return results


def _common_device(operator: _Operator, tensors: list[Tensor], labels: list[Label]) -> int | None:
    """Returns the device on which the operator runs, or ``None`` if no operand's is known."""
    known = [(at, label.index) for at, label in enumerate(labels) if not label.is_guess]
    if not _spans_devices(labels):
        has_only_scalars = all(index == HOST and not tensors[at].dim() for at, index in known)
        return None if has_only_scalars and len(known) < max(len(labels), 1) else known[0][1]
    if operator.name in _MIXING:
        return known[0][1]
    if operator.namespace != "aten":  # Its kernel has rules of its own.
        return _first_gpu([labels[at] for at, _ in known])

    def may_be_on_host(at: int) -> bool:
        is_written = at == 0 and operator.name.endswith("_")
        is_scalar = not tensors[at].dim() and not is_written
        is_index = (
            at > 0 and operator.name in waits.INDEXING and not tensors[at].is_floating_point()
        )
        return is_scalar or is_index or storage_of(tensors[at]) is None

    first, *others = dict.fromkeys(
        index for at, index in known if index != HOST or not may_be_on_host(at)
    )
    if others:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{card.device_at(first)} and {card.device_at(others[0])}! (in aten::{operator.name})"
        )
    return first


def _call(func: Any, operator: _Operator, index: int, args: Any, kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    if operator.namespace == "c10d":
        with nccl.calling(operator.name, args):
            return func(*args, **kwargs)
    if operator.namespace == "_c10d_functional":
        nccl.check_functional(args)
    if operator.namespace == "symm_mem":
        symmetric.before_operator(operator.name, index)
        run = functools.partial(_call_kernel, func, operator, index, kwargs=kwargs)
        with streams.explaining_timeouts():
            return compiled.with_symmetric_operands(operator.name, args, run)
    return _call_kernel(func, operator, index, args, kwargs)


def _call_kernel(
    func: Any, operator: _Operator, index: int, args: Any, kwargs: dict[str, Any]
) -> Any:
    __tracebackhide__ = True
    if key := _python_kernel(operator, index):
        with _with_the_mode():  # torch has taken the mode off while it handles this call.
            return func.redispatch(_key_set(key), *args, **kwargs)
    run: Callable[[], Any] = functools.partial(func, *args, **kwargs)
    if operator.is_random:
        run = functools.partial(randomness.draw, func, index, args, kwargs)
    if index == HOST:
        return run()
    if operator.namespace == "aten":
        products.refuse_integers(operator.name, args)
    if product := products.OVERLOADS.get(func.name()):
        run = functools.partial(products.multiply, product, *args, **kwargs)
    if func is torch.ops.aten.histc.default and not args[0].is_floating_point():
        run = functools.partial(_count_integers, *args, **kwargs)
    try:
        return memory.in_current_pool(index, run)
    except NotImplementedError as error:
        if "not implemented for" in str(error):
            raise patches.cannot(
                f"{func.name()} with torch's kernel for the CPU: {error}"
            ) from None
        if "CPU" not in str(error):
            raise
        raise patches.cannot(
            f"{func.name()}, which has no kernel for these operands but a compiled one for CUDA"
        ) from error
    except RuntimeError as error:
        if _NO_MEMORY not in str(error):
            raise
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. symmem emulate keeps the tensors of cuda:{index} in this "
            f"machine's memory, which has run out: {error}"
        ) from None


def _count_integers(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only a GPU's ``histc`` takes integers."""
    return tensor.double().histc(*args, **kwargs).to(tensor.dtype)


def _python_kernel(operator: _Operator, index: int) -> Any:
    """Returns the dispatch key of a kernel that is written in Python, and so must see labels."""
    keys = base.DispatchKey
    if (
        index != HOST
        and operator.namespace != "aten"
        and f"{operator.entry}CUDA" in _python_kernels
    ):
        return keys.CUDA
    if operator.namespace in _OWN:
        return None
    for_any_device = ("CompositeExplicitAutograd", "CompositeImplicitAutograd", "")
    if any(f"{operator.entry}{key}" in _python_kernels for key in ("CPU", *for_any_device)):
        return keys.CPU
    return None


def _labelled(result: Any, operands: list[Any], index: int, *, is_guess: bool) -> Any:
    for tensor in tensors_in([result]):
        storage = storage_of(tensor)
        label = label_on(storage)
        if label is placement.UNLABELLED:
            is_new = not any(storage is each for each in operands)
            needs_label = is_new and (is_guess or index != HOST)
        else:
            needs_label = label.is_guess and not is_guess
        if needs_label:
            placement.put_label(storage, Label(index, is_guess=is_guess))
    return result


def _attach(usual: Callable[..., Any], future: object, callback: Any) -> Any:
    """A future's callback may run on a thread that Python did not start."""
    if not callable(callback):
        return usual(future, callback)

    stream = checked.thread.stream

    @functools.wraps(callback)
    def run(done: object) -> Any:
        __tracebackhide__ = True
        with _with_the_mode(), checked.on(stream):
            return callback(done)

    return usual(future, run)


def _register(
    usual: Callable[..., None],
    library: Any,
    op_name: Any,
    fn: Any,
    dispatch_key: str = "",
    **rest: Any,
) -> None:
    """The dispatcher takes every tensor for the CPU's, also in the layers above this mode."""
    usual(library, op_name, fn, dispatch_key, **rest)
    if (key := dispatch_key or library.dispatch_key) in ("AutogradCUDA", "AutocastCUDA"):
        with contextlib.suppress(RuntimeError):  # The operator has such a kernel for the CPU too.
            usual(library, op_name, fn, key.replace("CUDA", "CPU"), **rest)


def install() -> None:
    base.hide_from_compiler(DeviceMode.__torch_dispatch__)
    ThreadSetting(_push, lambda: mode_stack.remove(_mode)).start()
    patches.wrap(
        torch.futures.Future, "__init__", lambda usual, future, devices=None: usual(future)
    )
    patches.wrap(torch.library.Library, "impl", _register)
    for name in ("then", "add_done_callback"):
        patches.wrap(base.Future, name, _attach, for_symmem=True)

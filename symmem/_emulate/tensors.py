"""Tensors and storages say which GPU they are on, and are copied when they move."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .._base import compat as base
from . import card, compat, operators, patches, placement, streams
from .card import CPU, HOST
from .patches import Function
from .placement import Label, label_of, label_on

_to = base.TensorBase.to


def _getter(owner: type, name: str, on_gpu: Callable[[int], object], label: Function) -> None:
    usual = getattr(owner, name).__get__

    def get(self: Any) -> Any:
        if not patches.caller_is_symmem() and (index := label(self).index) != HOST:
            return on_gpu(index)
        with base.without_torch_function():
            return usual(self)

    setattr(owner, name, property(get))


def method(name: str, wrapper: Function) -> None:
    """Wraps a method whose arguments are translated, and so must be translated only once.

    torch would hand the wrapper to each ``__torch_function__``, which would call it again with
    the translated arguments. So those go first.
    """
    usual = getattr(Tensor, name)

    @functools.wraps(usual)
    def replacement(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if patches.caller_is_symmem():
            with base.without_torch_function():
                return usual(self, *args, **kwargs)
        if has_torch_function((self,)):
            return handle_torch_function(replacement, (self,), self, *args, **kwargs)
        if base.count_dispatch_modes() > 1 and base.is_fake(self):
            return usual(self, *args, **kwargs)
        return wrapper(usual, self, *args, **kwargs)

    setattr(Tensor, name, replacement)


def move(tensor: Tensor, index: int, **options: Any) -> Tensor:
    """Acts as ``Tensor.to``. A gradient goes back to the device that the tensor came from."""
    source = label_of(tensor).index
    if source != index:
        options["copy"] = True
    with placement.targeting(index), base.without_torch_function():
        moved: Tensor = _to(tensor, CPU, **options)
    if source != index and moved.grad_fn is not None:
        moved.grad_fn.register_hook(functools.partial(_move_gradients, source))
    return moved if moved is tensor else placement.place(moved, index)


def _move_gradients(index: int, gradients: tuple[Tensor | None, ...], _: object) -> Any:
    return tuple(None if each is None else move(each, index) for each in gradients)


def _to_anywhere(usual: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], torch.dtype):
        return usual(tensor, *args, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    elif (other := kwargs.pop("other", kwargs.pop("tensor", None))) is not None:
        args = other.device, other.dtype
    options = dict(zip(("device", "dtype", "non_blocking", "copy"), args, strict=False), **kwargs)
    device = options.pop("device", None)
    if device is None or (index := card.index_of(device)) is None:
        return usual(tensor, *args, **kwargs)
    return move(tensor, index, **options)


def _cuda(
    _: Function, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> Tensor:
    return move(tensor, card.gpu(device), non_blocking=non_blocking, **options)


def _type(
    usual: Function, tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any
) -> Any:
    index = label_of(tensor).index
    if dtype is None:
        return usual(tensor).replace("torch.", "torch.cuda.") if index != HOST else usual(tensor)
    if isinstance(dtype, torch.dtype):
        return usual(tensor, dtype, non_blocking, **kwargs)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    target = (index if index != HOST else card.current()) if ".cuda." in name else HOST
    return move(usual(tensor, name.replace(".cuda.", "."), non_blocking, **kwargs), target)


def _copy(usual: Function, tensor: Tensor, src: Any, *args: Any, **kwargs: Any) -> Any:
    """The program's own copy moves data, and never changes the device of its destination."""
    index = label_of(tensor).index
    if isinstance(src, Tensor) and src.requires_grad and label_of(src).index != index:
        src = move(src, index)
    return usual(placement.place(tensor, index), src, *args, **kwargs)


def _assign(usual: Function, tensor: Tensor, key: object, value: object) -> None:
    __tracebackhide__ = True
    placement.thread.assigns_a_number = isinstance(value, (int, float, complex))
    try:
        usual(placement.place(tensor, label_of(tensor).index), key, value)
    finally:
        placement.thread.assigns_a_number = False


def _install_grad() -> None:
    """A scalar on the host may take part in a GPU's work, and autograd brings its gradient back."""
    usual = base.TensorBase.grad

    def get(tensor: Tensor) -> Tensor | None:
        grad: Tensor | None = usual.__get__(tensor)
        if type(grad) is Tensor and not grad.dim() and placement.is_on_host(tensor):
            placement.place(grad, HOST)
        return grad

    Tensor.grad = property(get, usual.__set__, usual.__delete__)  # type: ignore[assignment]


def _numpy(usual: Function, tensor: Tensor, *, force: bool = False) -> Any:
    if (index := label_of(tensor).index) == HOST:
        return usual(tensor, force=force)
    if not force:
        raise TypeError(
            f"can't convert cuda:{index} device type tensor to numpy. Use Tensor.cpu() to copy the "
            "tensor to host memory first."
        )
    return usual(move(tensor.detach(), HOST), force=True)


def _read_by_host(usual: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """These methods read a tensor with no operator that the mode could see.

    Inside an operator, where the mode is off, they stand for a part of its kernel.
    """
    result = usual(tensor, *args, **kwargs)
    if (index := label_of(tensor).index) != HOST and operators.mode_is_on():
        streams.current_stream(index).synchronize()
    return result


def _only_on_host(what: str, usual: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if label_of(tensor).index != HOST:
        raise patches.cannot(what)
    return usual(tensor, *args, **kwargs)


def _no_cuda_array(_: Tensor) -> None:
    """Its reader would take the address for a GPU's. torch needs the class to keep the name."""
    raise AttributeError("under symmem emulate, a tensor has no __cuda_array_interface__")


def pin(tensor: Tensor) -> Tensor:
    if (index := label_of(tensor).index) != HOST:
        raise RuntimeError(
            f"cannot pin a tensor on cuda:{index}: only dense CPU tensors can be pinned"
        )
    placement.put_label(placement.storage_of(tensor), Label(HOST, is_pinned=True))
    return tensor


def _pin_memory(_: Function, tensor: Tensor, device: object = None) -> Tensor:
    return tensor if label_of(tensor).is_pinned else pin(tensor.clone())


def _record_stream(_: Function, tensor: Tensor, stream: torch.Stream) -> None:
    """There is nothing to record: when a tensor is freed, all work that used it has run."""
    if placement.is_on_host(tensor):
        raise NotImplementedError("record_stream needs a CUDA tensor, but this one is on the CPU")


def _parse_to(usual: Function, *args: Any, **kwargs: Any) -> Any:
    """``Module.to`` reads its arguments with this."""
    if args and isinstance(args[0], Tensor):
        return args[0].device, *usual(*args, **kwargs)[1:]
    if args and type(args[0]) is int:
        args = torch.device(args[0]), *args[1:]
    elif type(kwargs.get("device")) is int:
        kwargs["device"] = torch.device(kwargs["device"])
    return usual(*args, **kwargs)


def _make_wrapper(usual: Function, *args: Any, **kwargs: Any) -> Any:
    """A wrapper that was really on a GPU would send autograd there."""
    index = None if kwargs.get("device") is None else card.index_of(kwargs["device"])
    if index is None or index == HOST or base.a_mode_traces():
        return usual(*args, **kwargs)
    made = usual(*args, **kwargs | {"device": CPU})
    with base.without_torch_function():
        placement.put_label(base.TensorBase.untyped_storage(made), Label(index), counted=False)
    return made


def _new_storage(usual: Function, kind: type, *args: Any, **kwargs: Any) -> Any:
    index = None if kwargs.get("device") is None else card.index_of(kwargs["device"])
    if index is None or index == HOST:
        return usual(kind, *args, **kwargs)
    storage = usual(kind, *args, **kwargs | {"device": CPU})
    placement.put_label(storage, Label(index))
    return storage


def _resize_storage(usual: Function, storage: torch.UntypedStorage, size: int) -> Any:
    result = usual(storage, size)
    if (label := label_on(storage)).index != HOST:
        label.count(size)
    return result


def _install_storages() -> None:
    storage = torch.UntypedStorage
    _getter(storage, "device", card.device_at, label_on)
    patches.wrap(storage, "resize_", _resize_storage, for_symmem=True)
    usual = storage.__new__
    storage.__new__ = staticmethod(functools.partial(_new_storage, usual))  # type: ignore[method-assign]
    compat.replace("share_cuda_storage", patches.refusal("sending a CUDA tensor to a process"))


def install() -> None:
    _getter(Tensor, "device", card.device_at, label_of)
    _getter(Tensor, "is_cuda", lambda _: True, label_of)
    _getter(Tensor, "is_cpu", lambda _: False, label_of)
    methods: dict[str, Function] = {
        "to": _to_anywhere,
        "cuda": _cuda,
        "cpu": lambda _, tensor, **options: move(tensor, HOST, **options),
        "type": _type,
        "type_as": lambda _, tensor, other: tensor.to(other),
        "get_device": lambda _, tensor: label_of(tensor).index,
        "numpy": _numpy,
        "pin_memory": _pin_memory,
        "is_pinned": lambda _, tensor, device=None: label_of(tensor).is_pinned,
        "record_stream": _record_stream,
    }
    for name, wrapper in methods.items():
        method(name, wrapper)
    patches.wrap(Tensor, "copy_", _copy)
    patches.wrap(Tensor, "__setitem__", _assign)
    _install_grad()
    for name in ("tolist", "__repr__"):
        patches.wrap(Tensor, name, _read_by_host, for_symmem=True)
    exporting = functools.partial(_only_on_host, "handing a CUDA tensor to another library")
    patches.wrap(Tensor, "__dlpack__", exporting)
    vars(torch)["to_dlpack"] = patches.wrap(torch.utils.dlpack, "to_dlpack", exporting)
    compat.replace("cuda_array", property(_no_cuda_array))
    patches.wrap(*compat.place_of("parse_to"), _parse_to)
    wrapping = functools.partial(_make_wrapper, compat.find("make_wrapper"))
    compat.replace("make_wrapper", staticmethod(wrapping))
    _install_storages()

"""The functions that make a tensor on a device which the program names, or on the default one.

They are wrapped in Python since only there is ``torch.zeros(3)`` known to be the program's wish
for a tensor on the host, and not torch's own wish for one beside some operand.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._base import compat as base
from .._base.arguments import tensors_in
from . import card, compat, patches, placement, tensors
from .card import CPU, HOST
from .patches import Function

#: These take their values, and by default their device, from their first argument.
_CONVERSIONS = ("tensor", "as_tensor", "asarray")
#: These are by default on the device of an argument.
_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")

_DeviceContext = compat.find("DeviceContext")
_function_modes = compat.find("function_modes")


def _default_device() -> Any:
    """Returns the device of ``torch.set_default_device`` or ``with torch.device``, if any."""
    modes = _function_modes() if base.count_function_modes() else ()
    return next((each.device for each in modes if isinstance(each, _DeviceContext)), None)


def _make(device: Any, usual: Function, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    pinned = kwargs.pop("pin_memory", False)
    index = None if device is None or _is_faked() else card.index_of(device)
    if index is None:
        made = usual(*args, **kwargs)
    else:
        with placement.targeting(index):
            made = usual(*args, **kwargs | {"device": CPU})
        if isinstance(made, Tensor):
            placement.place(made, index)
    return tensors.pin(made) if pinned else made


def _is_faked() -> bool:
    return base.count_dispatch_modes() > 1 and base.a_mode_traces() and not base.is_making_graph()


def _named_or_default(kwargs: dict[str, Any]) -> Any:
    return _default_device() if kwargs.get("device") is None else kwargs["device"]


def _factory(usual: Function, /, *args: Any, **kwargs: Any) -> Any:
    device = _named_or_default(kwargs)
    if device is None:
        given = next(tensors_in([kwargs.get("out"), *args]), None)
        device = CPU if given is None else given.device
    if usual.__name__.startswith("sparse"):  # The result would share its arguments' storages.
        args = tuple(each.to(device) if isinstance(each, Tensor) else each for each in args)
    return _make(device, usual, *args, **kwargs)


def _like(usual: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _make(kwargs.get("device"), usual, *args, **kwargs)


def _convert(usual: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Makes the tensor where its data is, and then moves it."""
    if len(args) > 2:  # Only as_tensor takes its device by position.
        args, kwargs = args[:2], kwargs | {"device": args[2]}
    device = _named_or_default(kwargs)
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    source = placement.label_of(data).index if isinstance(data, Tensor) else HOST
    index = source if device is None else card.index_of(device)
    if index is None or _is_faked() or (device is None and getattr(data, "is_meta", False)):
        return usual(*args, **kwargs)
    moves = index != source
    requires_grad = moves and kwargs.get("requires_grad") and kwargs.pop("requires_grad")
    made = _make(card.device_at(source), usual, *args, **kwargs)
    if moves and kwargs.get("copy") is False:
        raise ValueError(
            f"can't alias tensor from device '{card.device_at(source)}' "
            f"to '{card.device_at(index)}'."
        )
    made = tensors.move(made, index) if moves else made
    return made.requires_grad_() if requires_grad else made


def _new_tensor(_: Function, tensor: Tensor, data: object, **kwargs: Any) -> Tensor:
    given = {name: value for name, value in kwargs.items() if value is not None}
    defaults: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.tensor(data, **defaults | given)


def _new(usual: Function, tensor: Tensor, *args: Any, device: object = None) -> Any:
    index = placement.label_of(tensor).index if device is None else card.index_of(device)
    return _on(HOST if index is None else index, usual, tensor, *args)


def _on(index: int, usual: Function, *args: Any) -> Tensor:
    with placement.targeting(index):
        return placement.place(usual(*args), index)


def _normal(usual: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Given only numbers it is a factory, though one that ignores the default device."""
    has_operand = any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
    device = kwargs.get("device")
    return _make(CPU if device is None and not has_operand else device, usual, *args, **kwargs)


def _one_hot(usual: Function, /, input: Tensor, num_classes: int = -1) -> Any:
    """Given the number of classes, a GPU checks the indices without the host's waiting for it."""
    placement.thread.checks_on_device = num_classes != -1
    try:
        return usual(input, num_classes)
    finally:
        placement.thread.checks_on_device = False


def _construct(usual: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """A legacy constructor makes a tensor on the host, unless it is given one to alias."""
    made: Tensor = usual(*args, **kwargs)
    is_alias = any(isinstance(each, Tensor) for each in args)
    return (
        made if is_alias or not placement.label_of(made).is_guess else placement.place(made, HOST)
    )


def _new_instance(usual: Function, kind: type, /, *args: Any, **kwargs: Any) -> Tensor:
    """A tensor that has been through a dispatch mode can no longer become one of a subclass."""
    if kind is Tensor:
        return _construct(usual, kind, *args, **kwargs)
    with base.without_torch_dispatch():
        return usual(kind, *args, **kwargs)  # type: ignore[no-any-return]


class _TensorType(type):
    """``torch.FloatTensor``, ``torch.cuda.FloatTensor`` and their like."""

    #: torch's own type for the CPU, whose constructor cannot be replaced.
    native: Any
    is_cuda: bool

    def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
        if not cls.is_cuda:
            return _construct(cls.native, *args, **kwargs)
        index = card.gpu(kwargs.pop("device", None))
        return tensors.move(cls.native(*args, **kwargs), index)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.type() == f"{cls.__module__}.{cls.__name__}"


def _set_default_type(usual: Function, kind: Any) -> None:
    kind = base.look_up(kind) if isinstance(kind, str) else kind
    if getattr(kind, "is_cuda", False) is True:
        raise patches.cannot("a default tensor type for CUDA", "call torch.set_default_device")
    usual(kind.native if isinstance(kind, _TensorType) else kind)


def _install_legacy_constructors() -> None:
    patches.wrap(Tensor, "__new__", _new_instance)
    for name in [name for name in torch.cuda.__all__ if name.endswith("Tensor")]:
        native = getattr(torch, name)
        members = {each: getattr(native, each) for each in ("dtype", "layout", "is_sparse")}
        for module in (torch, torch.cuda):
            own = {"__module__": module.__name__, "native": native, "is_cuda": module is torch.cuda}
            setattr(module, name, _TensorType(name, (), members | own))
    patches.wrap(torch, "set_default_tensor_type", _set_default_type)


def _wrap(module: Any, name: str, wrapper: Function) -> None:
    """TorchScript knows torch's functions by their identity, so it is told of the new one."""
    builtin = compat.find("script_builtin")(getattr(module, name))
    replacement = patches.wrap(module, name, wrapper)
    if builtin:
        compat.find("register_script_builtin")(replacement, builtin)


def install() -> None:
    # torch caches this set, so that it goes on holding the functions that it will be shown.
    factories = compat.find("factories")()
    for module in (torch, torch.fft):
        for name in [name for name, value in vars(module).items() if _is_in(value, factories)]:
            _wrap(module, name, _convert if name in _CONVERSIONS else _factory)
    for name in _LIKE:
        _wrap(torch, f"{name}_like", _like)
    _wrap(torch, "normal", _normal)
    _wrap(torch.nn.functional, "one_hot", _one_hot)
    _wrap(torch, "from_numpy", functools.partial(_on, HOST))
    for name in _METHODS:
        tensors.method(name, _like)
    tensors.method("new_tensor", _new_tensor)
    tensors.method("new", _new)
    _install_legacy_constructors()


def _is_in(value: object, functions: set[object]) -> bool:
    return isinstance(value, type(len)) and value in functions

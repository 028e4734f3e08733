"""Makes the check that ``fullgraph=True`` asks for, though the function then runs uncompiled.

Dynamo traces the function as it would for a GPU, and its graph is never run. Its guards are kept,
so that a call which might take another path is traced again.

Autograd aborts at a fake CUDA tensor where torch has no GPU. So the trace's fake tensors are on the
CPU, and Dynamo tells the function that they are on the current GPU. The fake tensors with which
``while_loop`` and the like trace their functions are on the CPU too.
"""

import threading
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from .._base import compat as base
from .._base.extension import PACKAGE
from . import card, compat, patches
from .patches import Function

_Guard = Callable[[object], bool]
_traced: weakref.WeakKeyDictionary[CodeType, list[_Guard]] = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    is_tracing = False


_thread = _Thread()


def checking(callback: object) -> Callable[..., object]:
    """Turns Dynamo's callback into one that raises at a graph break, and compiles nothing."""

    def check(frame: Any, _cache: object, state: object) -> object:
        __tracebackhide__ = True
        if frame.f_code.co_filename.startswith(PACKAGE):  # It stands for native code of torch's.
            return compat.run_uncompiled()
        with compat.find("without_modes")():
            if not any(holds(frame.f_locals) for holds in _traced.get(frame.f_code, ())):
                outcome = _trace(callback, frame, state)
                if not (guard := compat.guard_of(outcome)):
                    return outcome  # Dynamo passes over this frame, and traces its callees.
                _traced.setdefault(frame.f_code, []).append(guard)
        return compat.run_uncompiled()

    return check


def _trace(callback: object, frame: Any, state: object) -> object:
    __tracebackhide__ = True
    _thread.is_tracing = True
    try:
        return base.with_backend(callback, "eager")(frame, None, state)
    except Exception as error:
        raise patches.cannot(
            f"torch.compile with fullgraph=True of {frame.f_code.co_name}, which has a graph "
            "break, or calls something that Dynamo cannot trace under emulation",
            "set TORCH_COMPILE_DISABLE=1 to run it unchecked. Dynamo says: "
            + str(error).partition("\n")[0],
        ) from error
    finally:
        _thread.is_tracing = False


def _make_fake(usual: Function, *args: Any, **kwargs: Any) -> Any:
    def moved(value: object) -> object:
        is_gpu = isinstance(value, (str, card.Device)) and str(value).startswith("cuda")
        moves = is_gpu and (_thread.is_tracing or compat.is_in_a_higher_order_operator())
        return card.CPU if moves else value

    return usual(*map(moved, args), **{name: moved(each) for name, each in kwargs.items()})


def _describe_fake(usual: Function, fake: object) -> Any:
    facts = usual(fake)
    if _thread.is_tracing and facts["device"] == card.CPU:
        facts["device"] = card.Device("cuda", card.current())
    return facts


def install() -> None:
    compat.find("forget_trace_rules")()  # They may list functions that are now replaced.
    patches.wrap(*compat.place_of("make_fake"), _make_fake, for_symmem=True)
    patches.wrap(*compat.place_of("describe_fake"), _describe_fake, for_symmem=True)

"""The dispatch mode that logs what torch's operators touch. Every thread has it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._base import _C, compat, mode_stack
from ..._base.arguments import tensors_in
from ..._leaks import storages
from ..._leaks.modes import ObservingMode
from ..events import READ, WRITE, Touch
from . import calls, nvshmem_operators, selections
from .distributed import FUNCTIONAL
from .foreign import ForeignCode
from .raw_accesses import touch_of_storage
from .recorder import Recorder
from .schemas import STATISTICS, Schema, Strategy, schema_of
from .unseen import Unseen, is_on_a_gpu, is_on_the_cpu
from .works import Works

#: The higher-order operators that only call the functions that they are given.
_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan", "invoke_subgraph")


class AccessMode(ObservingMode):
    """This mode goes beneath the other modes, where it sees what really runs."""

    def __init__(
        self, recorder: Recorder, works: Works, unseen: Unseen, foreign: ForeignCode
    ) -> None:
        super().__init__()
        self._foreign = foreign
        self.recorder, self._works, self._unseen = recorder, works, unseen

    def put_beneath(self) -> None:
        """Puts this mode on the calling thread's stack. Only the first thread needs ``push``."""
        mode_stack.put_lowest(self)

    def remove(self) -> None:
        mode_stack.remove(self)

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """Watches a callback, which may run on a thread that Python does not know."""
        if not self.recorder.is_open or mode_stack.has(self):
            yield
            return
        self.put_beneath()
        try:
            yield
        finally:
            self.remove()

    def defers_to(self, subclasses: tuple[type, ...]) -> bool:
        return not compat.count_dispatch_modes() and any(map(compat.dispatches_itself, subclasses))

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        traced = compat.count_dispatch_modes()  # Only torch's tracers can be lower still.
        if not self.recorder.is_open:
            return func(*args, **kwargs)
        if not isinstance(func, compat.OpOverload):
            return func(*args, **kwargs) if traced else self._higher_order(func, args, kwargs)
        schema = schema_of(func)
        if (strategy := schema.strategy) is Strategy.NOTHING:
            return func(*args, **kwargs)
        if strategy is not Strategy.SCHEMA and not traced and _is_for_the_cpu(schema, args, kwargs):
            return self._look_inside(schema, func, args, kwargs)
        if (
            schema.name.startswith("symm_mem.")
            and not traced
            and any(map(is_on_a_gpu, tensors_in(args)))
        ):
            self._unseen.note_cuda()  # The memory may be torch's own, which no heap knows.
        result = func(*args, **kwargs)
        heap, operands = self.recorder.heap, (args, result, *kwargs.values())
        if strategy is not Strategy.INSIDE and _C.races.may_be_symmetric(heap, operands):
            self._log(schema, args, kwargs, result)
        return result

    @contextlib.contextmanager
    def _again(self, operator: str | None) -> Iterator[None]:
        """Pushes this mode again, since torch pops a mode while that handles an operator."""
        thread = self.recorder.thread
        outer = thread.operator
        is_functional = operator and operator.startswith(FUNCTIONAL)
        thread.operator = operator if is_functional else outer or operator
        compat.push_dispatch_mode(self)
        try:
            yield
        finally:
            compat.pop_dispatch_mode(None)
            thread.operator = outer

    def _look_inside(self, schema: Schema, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        logged, first_call = self.recorder.thread.logged, calls.next_number()
        is_wait = schema.name.startswith(f"{FUNCTIONAL}wait_tensor")
        if nvshmem_operators.is_emulated(schema.name):
            nvshmem_operators.log_peers_writes(self.recorder, schema, args, kwargs)
        is_custom = schema.strategy is Strategy.INSIDE_OR_SCHEMA
        operands = tensors_in([args, list(kwargs.values())] if is_custom else [])
        with (
            self._again(None if is_custom else schema.name),
            self._foreign.declaring(operands) as addresses,
        ):
            result = compat.run_on_the_cpu(func, args, kwargs)
        if is_wait:
            self._works.waited_for(tensors_in(args))
        elif schema.name.startswith(FUNCTIONAL):
            self._works.tie(first_call, tensors_in([result]))
        elif is_custom and (addresses or self.recorder.thread.logged == logged):
            self._log(schema, args, kwargs, None)
        return result

    def _higher_order(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def watched(function: Callable[..., Any], *given: Any) -> Any:
            with self._again(None):
                return function(*given)

        logged, name = self.recorder.thread.logged, func.name()
        if name in _CONTROL_FLOW:
            if name == "cond":
                self._log_reads(name, args[:1])
            return func(
                *[functools.partial(watched, a) if callable(a) else a for a in args], **kwargs
            )
        result = func(*args, **kwargs)
        if self.recorder.thread.logged == logged:
            self._log_reads(name, (args, *kwargs.values()))
        return result

    def _log_reads(self, name: str, values: Iterable[object]) -> None:
        recorder = self.recorder
        recorder.log_access(name, *(recorder.touch_of(READ, each) for each in tensors_in(values)))

    def _log(self, schema: Schema, args: Any, kwargs: dict[str, Any], result: object) -> None:
        touch_of, kinds = self.recorder.touch_of, schema.kinds
        given = dict(zip(kinds, args, strict=False), **kwargs)
        if schema.name == "native_batch_norm" and given["training"]:
            kinds = kinds | dict.fromkeys(STATISTICS, WRITE)  # Its schema does not admit it.
        touches: list[Touch] = []
        for at, (name, value) in enumerate(given.items()):
            if (kind := kinds[name]) is None or not isinstance(value, (Tensor, list, tuple)):
                continue
            for tensor in tensors_in([value]):
                if touch := touch_of(kind, tensor):
                    touches += self._narrowed(schema, touch, args, kwargs) if at == 0 else [touch]
                elif tensor.layout is not torch.strided or tensor.is_nested:
                    touches += self._touches_of_parts(kind, tensor)
        if schema.fills_results:  # They are symmetric if a pool is capturing them.
            operands = [touch[1] for touch in touches]
            made = (touch_of(WRITE, each) for each in tensors_in([result]))
            touches += [touch for touch in made if touch and touch[1] not in operands]
        self.recorder.log_access(schema.name, *touches)

    def _touches_of_parts(self, kind: int, tensor: Tensor) -> list[Touch]:
        """A sparse or a nested tensor may have been made around symmetric memory."""
        found = [
            touch_of_storage(self.recorder, kind, storage)
            if part is tensor
            else self.recorder.touch_of(kind, part)
            for part, storage in storages.parts_of(tensor)
        ]
        return [touch for touch in found if touch]

    def _narrowed(
        self, schema: Schema, whole: Touch, args: Any, kwargs: dict[str, Any]
    ) -> list[Touch]:
        """Returns what is touched of the first operand, of which some operators use only a part."""
        kind, buffer, regions = whole
        if schema.view:
            views = tensors_in([schema.view(*args, **kwargs)])
            return [touch for each in views if (touch := self.recorder.touch_of(kind, each))]
        if (select := selections.SELECTORS.get(schema.name)) and args[0].dim():
            regions = selections.regions_of(*select(*args), regions[0][0])
        return [(kind, buffer, regions)] if regions else []


def _is_for_the_cpu(schema: Schema, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the dispatcher would choose the operator's kernel for dense CPU tensors."""
    tensors = list(tensors_in([args, list(kwargs.values())]))
    return (bool(tensors) or schema.name.startswith("symmem.")) and all(
        is_on_the_cpu(each)
        and each.layout is torch.strided
        and not (each.is_quantized or each.is_nested)
        for each in tensors
    )

"""Logs the calls of torch.distributed, under any backend and on any thread.

They are all operators of torch's ``c10d`` library. A kernel for the ``BackendSelect`` key, which
they do not otherwise use, sees each on its way to the backend.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base import _C, compat
from ..events import READ, WRITE
from .calls import LoggedCall, LoggedCollective
from .flows import DataFlow
from .recorder import Recorder
from .works import PendingCall, Works

_Given = dict[str, Any]
#: A function that makes the call, and returns its result and its Work, if it has one.
_Run = Callable[[], tuple[Any, dist.Work | None]]


def _flows_of(name: str, outputs: Any, inputs: Any, given: _Given) -> list[DataFlow]:
    """``outputs`` and ``inputs`` are the first two arguments of the operator called ``name``."""
    spec, root = _COLLECTIVES[name], given.get("root_rank", 0)
    if spec.inputs == _Form.NONE:
        return [DataFlow(spec, outputs if spec.in_place else (), root=root)]
    if name == "allgather_coalesced_":  # It has a list for each rank, not one for each input.
        columns = zip(*outputs, inputs, strict=False)
        return [DataFlow(spec, by_rank, [tensor]) for *by_rank, tensor in columns]
    if _Form.LIST in (spec.outputs, spec.inputs):
        return [DataFlow(spec, _flat(outputs), _flat(inputs), root)]
    rows = given.get("output_split_sizes", ())
    pairs = zip(_listed(outputs), _listed(inputs), strict=False)
    return [DataFlow(spec, [out], [tensor], root, rows) for out, tensor in pairs]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _flat(lists: list[Any]) -> list[Tensor]:
    return [tensor for each in lists for tensor in _listed(each)]


_Form = _C.collectives.Form
_COLLECTIVES = {name: spec for spec in _C.collectives.TABLE.values() for name in spec.c10d}
_MESSAGES = ("send", "recv_", "recv_any_source_")
#: The prefix of the operators that make such calls, and leave the wait to ``wait_tensor``.
FUNCTIONAL = "_c10d_functional."


class _GroupInfo(NamedTuple):
    name: str
    ranks: tuple[int, ...]

    @staticmethod
    def of(group: dist.ProcessGroup) -> "_GroupInfo | None":
        """Returns ``None`` for a group that torch.distributed did not make and cannot list."""
        try:
            return _GroupInfo(group.group_name, tuple(dist.get_process_group_ranks(group)))
        except (KeyError, RuntimeError, ValueError):
            return None


class Distributed:
    def __init__(self, recorder: Recorder, works: Works) -> None:
        self._recorder, self._works = recorder, works
        self._library: torch.library.Library | None = torch.library.Library("c10d", "IMPL")
        for name in (*_COLLECTIVES, *_MESSAGES):
            if hasattr(torch.ops.c10d, name):
                operator = getattr(torch.ops.c10d, name).default
                kernel = functools.partial(
                    self.kernel, name, operator, compat.parameters_of(operator)
                )
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def close(self) -> None:
        self._library = None  # Dropping the library withdraws its kernels.

    def kernel(self, name: str, operator: Any, defaults: _Given, keys: Any, *arguments: Any) -> Any:
        def run() -> tuple[Any, dist.Work | None]:
            result = operator.redispatch(keys.remove(compat.DispatchKey.BackendSelect), *arguments)
            boxed = result[-1] if isinstance(result, tuple) else result
            return result, None if boxed is None else dist.Work.unbox(boxed)

        given = defaults | dict(zip(defaults, arguments, strict=False))
        members = dist.ProcessGroup.unbox(given["process_group"])
        group = _GroupInfo.of(members)
        if group is None or keys.has(compat.DispatchKey.Meta) or not self._recorder.is_open:
            return run()[0]
        if name in _MESSAGES:
            peer: Any = given.get("dst", given.get("src"))
            return self._message(run, group, name == "send", arguments[0], peer, given["tag"])
        shown = "monitored_barrier" if name == "monitored_barrier_" else _COLLECTIVES[name].name
        flows = _flows_of(name, arguments[0], arguments[1], given)
        if name == "reduce_" and "gloo" in dist.get_backend(members):
            flows = [dataclasses.replace(each, clobbers=True) for each in flows]
        return self._collective(run, group, shown, flows, bool(given.get("async_op")))

    def _collective(
        self, run: _Run, group: _GroupInfo, name: str, flows: list[DataFlow], lasting: bool
    ) -> Any:
        call = LoggedCollective(
            self._recorder, name, tuple(group), group.ranks, flows, lasting=lasting
        )
        result, work = _attempt(run, call)
        call.receives(piecemeal=True)
        self._follow(PendingCall(call), work, [out for each in flows for out in each.outputs])
        return result

    def _message(
        self,
        run: _Run,
        group: _GroupInfo,
        sending: bool,
        tensors: Sequence[Tensor],
        peer: int | None,
        tag: object,
    ) -> Any:
        recorder = self._recorder
        if peer is not None and not 0 <= peer < len(group.ranks):
            return run()[0]

        def route(other: int | None) -> tuple[Hashable, tuple[int, ...]]:
            ends = (recorder.rank, recorder.rank if other is None else group.ranks[other])
            ends = ends if sending else ends[::-1]
            return (group.name, ends, tag), ends

        def learn(work: dist.Work) -> None:
            source = compat.source_rank(work)
            call.begin(*route(source))
            call.follows([group.ranks[source]])

        touches = [recorder.touch_of(READ if sending else WRITE, each) for each in tensors]
        name = "send" if sending else "recv"
        lasting = name not in _callers_in_torch_distributed()
        call = LoggedCall(
            *(recorder, f"i{name}" if lasting else name, *route(peer), touches if sending else ()),
            lasting=lasting,
            is_message=True,
        )
        result, work = _attempt(run, call)
        if not sending:
            call.follows([] if peer is None else [group.ranks[peer]], *touches)
        self._follow(PendingCall(call, learn if peer is None else None), work, tensors)
        return result

    def _follow(
        self, pending: PendingCall, work: dist.Work | None, outputs: Sequence[Tensor]
    ) -> None:
        if work is None or not (pending.call.matters or pending.learn):
            pending.call.end()
        elif (self._recorder.thread.operator or "").startswith(FUNCTIONAL):
            self._works.until_wait_tensor(pending)
        elif pending.call.is_message or _callers_in_torch_distributed():
            self._works.until_waited(pending, work)
            if compat.works_are_registered():
                self._works.tie(pending.call.number, outputs)
        else:
            self._works.until_finished(pending, work)


def _attempt(run: _Run, call: LoggedCall) -> tuple[Any, dist.Work | None]:
    try:
        return run()
    except BaseException:
        call.abandon()
        raise


def _callers_in_torch_distributed() -> list[str]:
    """The names of torch.distributed's functions that are on this thread's stack.

    An operator is told neither whether Python or C++ will wait for its Work, nor whether it serves
    ``send`` or ``isend``. Wrappers would miss those functions where they were imported by name.
    """
    names, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is vars(dist.distributed_c10d):
            names.append(frame.f_code.co_name)
    return names

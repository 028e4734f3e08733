"""Streams and events. All work runs at once, in program order, whichever stream it is on.

The race check is told which stream each thread is on and what waits for what, so it judges by the
order that a GPU would keep. An operator runs on the current stream of its operands' GPU, and the
check sees only those on symmetric memory. So a thread counts as on the stream of a GPU that has
some, whichever GPU is current. If several have, their default streams count as one.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .._base.errors import PeerTimeoutError
from .._base.every_thread import ThreadSetting
from .._runtime import streams as checked
from . import card, compat, patches

IN_PROGRAM_ORDER = (
    "symmem emulate runs the work of all streams in program order, so it cannot emulate a wait for "
    "work that is queued later. If this is one, queue that work first"
)

_NativeStream: Any = torch.Stream
_NativeEvent: Any = torch.Event
#: c10's number for the CUDA type of device.
_CUDA = 1
#: As in torch, new streams come in turn from a pool of this size for each GPU and priority.
_POOL_SIZE = 32

_events = itertools.count(1)
_turns: dict[tuple[int, int], Iterator[int]] = {}
#: The id of each stream that has been made, by its GPU, its priority and its place in their pool.
_ids: dict[tuple[int, int, int], int] = {}
#: The GPUs on which this process has allocated symmetric memory.
_symmetric_gpus: list[int] = []


def note_symmetric_memory(index: int) -> None:
    if index != card.HOST and index not in _symmetric_gpus:
        _symmetric_gpus.append(index)
        _tell_the_check()


def has_symmetric_memory() -> bool:
    return bool(_symmetric_gpus)


def _is_bystander(index: int) -> bool:
    """Whether the symmetric memory is on other GPUs than this one."""
    return bool(_symmetric_gpus) and index not in _symmetric_gpus


def name_of(stream_id: int, index: int) -> str:
    if stream_id:
        return f"stream {stream_id}"
    return f"the default stream of cuda:{index}" if _is_bystander(index) else "the default stream"


def _name(stream: "Stream") -> str:
    return name_of(stream.stream_id, stream.device_index)


def on_the_current_gpu() -> contextlib.AbstractContextManager[None]:
    """A kernel is launched there, wherever its operands are."""
    return checked.on(_name(current_stream()))


@contextlib.contextmanager
def explaining_timeouts() -> Iterator[None]:
    try:
        yield
    except PeerTimeoutError as error:
        if _ids and IN_PROGRAM_ORDER not in str(error):
            error.args = (f"{error}\n{IN_PROGRAM_ORDER}",)
        raise


def _next_in_pool(index: int, priority: int) -> int:
    turn = next(_turns.setdefault((index, priority), itertools.cycle(range(_POOL_SIZE))))
    return _ids.setdefault((index, priority, turn), len(_ids) + 1)


class Stream(_NativeStream):  # type: ignore[misc]
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **known: int) -> "Stream":
        if not known:
            index = card.gpu(device)
            known = {"stream_id": _next_in_pool(index, priority), "device_index": index}
        made: Stream = super().__new__(cls, **known | {"device_type": _CUDA})
        made.priority = priority
        return made

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def __enter__(self) -> "Stream":
        _thread.outer.append((card.current(), current_stream(self.device_index)))
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        index, stream = _thread.outer.pop()
        set_stream(stream)
        card.exchange(index)

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    native_handle = cuda_stream

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        checked.wait_for(_name(stream), _name(self))

    def synchronize(self) -> None:
        checked.wait_for(_name(self), None)

    def query(self) -> bool:
        self.synchronize()
        return True


class Event(_NativeEvent):  # type: ignore[misc]
    def __new__(cls, *_args: object, **_kwargs: object) -> "Event":
        return super().__new__(cls, "cpu")  # type: ignore[no-any-return]

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        self._stream: Stream | None = None
        self._id = next(_events)

    def __repr__(self) -> str:
        return f"<torch.cuda.Event of {self._stream}>"

    @property
    def device(self) -> torch.device | None:
        return None if self._stream is None else self._stream.device

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream or current_stream()
        checked.record(self._id, _name(self._stream))

    def wait(self, stream: Stream | None = None) -> None:
        checked.wait(self._id, _name(stream or current_stream()))

    def synchronize(self) -> None:
        checked.wait(self._id, None)

    def query(self) -> bool:
        """The work has run. A program that learns so may rely on it, as after ``synchronize``."""
        self.synchronize()
        return True

    elapsed_time = patches.refusal("Event.elapsed_time, which measures the time of a GPU")
    ipc_handle = from_ipc_handle = patches.refusal("an event that processes share")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[int, Stream] = {}
        #: For each open ``with stream``: the GPU and the stream that were current before it.
        self.outer: list[tuple[int, Stream]] = []


_thread = _Thread()


def default_stream(device: Any = None) -> Stream:
    return Stream(stream_id=0, device_index=card.gpu(device))


def current_stream(device: Any = None) -> Stream:
    return _thread.current.get(card.gpu(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _thread.current[stream.device_index] = stream
        card.exchange(stream.device_index)


def _tell_the_check() -> None:
    index = _symmetric_gpus[-1] if _is_bystander(card.current()) else card.current()
    stream = _thread.current.get(index)
    checked.thread.stream = name_of(0 if stream is None else stream.stream_id, index)


def _synchronize(device: Any = None) -> None:
    index = card.gpu(device)
    for stream_id in (0, *(each for place, each in list(_ids.items()) if place[0] == index)):
        checked.wait_for(name_of(stream_id, index), None)


def _is_for_a_gpu(device: Any) -> bool:
    return device is None or torch.device(device).type == "cuda"


def _make_stream(device: Any = None, **options: Any) -> Any:
    return Stream(device, **options) if _is_for_a_gpu(device) else _NativeStream(device, **options)


def _make_event(device: Any = None, **options: Any) -> Any:
    return Event(**options) if _is_for_a_gpu(device) else _NativeEvent(device, **options)


def install() -> None:
    card.on_change.append(_tell_the_check)
    ThreadSetting(_tell_the_check, lambda: None).start()
    both = {"current_stream": current_stream, "set_stream": set_stream, "synchronize": _synchronize}
    patches.export(torch.accelerator, **{name: patches.twin(each) for name, each in both.items()})
    patches.export(
        torch.cuda,
        **both,
        Stream=Stream,
        Event=Event,
        default_stream=default_stream,
        is_current_stream_capturing=lambda: False,
    )
    vars(torch)["Stream"] = patches.stand_in(_NativeStream, _make_stream)
    vars(torch)["Event"] = patches.stand_in(_NativeEvent, _make_event)
    compat.replace("raw_stream", lambda index: current_stream(index).cuda_stream)
    compat.replace("sleep", lambda cycles: None)  # A delay on a stream orders nothing.

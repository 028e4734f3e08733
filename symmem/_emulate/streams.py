"""Streams and events. All work runs at once, in program order, whichever stream it is on."""

import itertools
import threading
from typing import Any

import torch

from . import card, compat, patches

_NativeStream: Any = torch.Stream
_NativeEvent: Any = torch.Event
#: c10's number for the CUDA type of device.
_CUDA = 1

_ids = itertools.count(1)


class Stream(_NativeStream):  # type: ignore[misc]
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **known: int) -> "Stream":
        known = known or {"stream_id": next(_ids), "device_index": card.gpu(device)}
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
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()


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

    def __repr__(self) -> str:
        return f"<torch.cuda.Event of {self._stream}>"

    @property
    def device(self) -> torch.device | None:
        return None if self._stream is None else self._stream.device

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream or current_stream()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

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
        card.exchange(stream.device_index)
        _thread.current[stream.device_index] = stream


def _synchronize(device: Any = None) -> None:
    card.gpu(device)


def _is_for_a_gpu(device: Any) -> bool:
    return device is None or torch.device(device).type == "cuda"


def _make_stream(device: Any = None, **options: Any) -> Any:
    return Stream(device, **options) if _is_for_a_gpu(device) else _NativeStream(device, **options)


def _make_event(device: Any = None, **options: Any) -> Any:
    return Event(**options) if _is_for_a_gpu(device) else _NativeEvent(device, **options)


def install() -> None:
    both = {"current_stream": current_stream, "set_stream": set_stream, "synchronize": _synchronize}
    patches.export(torch.accelerator, **both)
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

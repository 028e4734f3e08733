"""Finds backward passes that the race check cannot judge.

On a GPU, each node of a backward pass runs on the stream of its forward operator, so nodes may
overlap. Here all run on the calling stream, which would hide a race between two of them.
"""

import bisect
import threading

from .._base import compat as base
from .._runtime import streams as checked
from .._runtime.context import context
from . import card, compat

_SEVERAL_STREAMS = (
    "a backward pass touches symmetric memory in nodes that a GPU would run on different streams, "
    "and symmem emulate runs them on one. To check the rest, run the forward pass on one stream"
)
#: Autograd gives this number to the nodes that accumulate gradients, which no operator has made.
_NO_NUMBER = (1 << 64) - 1

_next_number = compat.find("next_node_number")
_current_node = compat.find("current_node")


class _Thread(threading.local):
    def __init__(self) -> None:
        #: The stream of the nodes from each number on. Autograd counts them for each thread.
        self.numbers: list[int] = [0]
        self.streams: list[str | None] = ["the default stream"]
        #: The latest backward pass that touched symmetric memory, and the stream of that node.
        self.touched: tuple[int, str | None] = -1, None


_thread = _Thread()


def _note_stream() -> None:
    if not context.observers:  # Only the present matters to a check that opens later.
        _thread.numbers, _thread.streams = [0], [checked.thread.stream]
    elif _thread.numbers[-1] == (number := _next_number()):
        _thread.streams[-1] = checked.thread.stream
    elif _thread.streams[-1] != checked.thread.stream:
        _thread.numbers.append(number)
        _thread.streams.append(checked.thread.stream)


def _why_unjudged() -> str:
    node = _current_node()
    if node is None or (number := compat.number_of(node)) == _NO_NUMBER:
        return ""
    stream = _thread.streams[bisect.bisect_right(_thread.numbers, number) - 1]
    before, _thread.touched = _thread.touched, (base.backward_pass(), stream)
    return _SEVERAL_STREAMS if before[0] == base.backward_pass() and before[1] != stream else ""


def install() -> None:
    card.on_change.append(_note_stream)
    checked.why_unjudged = _why_unjudged

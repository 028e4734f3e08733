"""What happens when torch has lost a name that symmem needs in order to follow one of its tracers.

Any graph may be given memory that peers share, and a graph that symmem has not seen could reorder
the accesses. Yet a program that only traces, or only allocates, must go on working. So a process
may then have either that tracer's graphs or a symmetric heap, and whichever comes second raises.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from torch import fx

from ..errors import BackendUnavailableError
from . import names

#: A tracer goes by the declared name of its module. Export and Inductor trace with ``make_fx``.
Tracer = Literal["dynamo", "make_fx"]


@dataclasses.dataclass
class _Losses:
    #: The text of the error, for each tracer that symmem cannot follow.
    lost: dict[Tracer, str] = dataclasses.field(default_factory=dict)
    #: The text of the error, once a tracer that symmem cannot follow has made a graph.
    unseen_graph: str | None = None
    has_heap: bool = False


_state = _Losses()


@contextlib.contextmanager
def needed_to_follow(tracer: Tracer) -> Iterator[None]:
    """Guards the setting of a hook: the error for a lost name is put off until a graph is made."""
    try:
        yield
    except BackendUnavailableError as error:
        if not _state.lost:
            _watch_new_nodes()
        _state.lost.setdefault(tracer, str(error))


def _watch_new_nodes() -> None:
    """Notices the graphs of a lost tracer, through the public method that every tracer calls."""
    usual = fx.Tracer.create_node

    @functools.wraps(usual)
    def create_node(tracer: Any, kind: str, target: Any, *rest: Any, **named: Any) -> Any:
        # torch may have moved the lost tracer, so we spare only one that is surely the other.
        home = type(tracer).__module__
        for lost, why in _state.lost.items():
            if not home.startswith(names.PATHS["make_fx" if lost == "dynamo" else "dynamo"]):
                note_unseen_graph(why, [target])
        return usual(tracer, kind, target, *rest, **named)

    fx.Tracer.create_node = create_node  # type: ignore[assignment]


def note_unseen_graph(why: str, targets: Iterable[object]) -> None:
    """Raises unless the graph, whose nodes have these targets, has nothing to do with symmem."""
    namespaces = {getattr(each, "namespace", None) for each in targets}
    if _state.has_heap or namespaces & {"symmem", "symm_mem"}:
        raise BackendUnavailableError(f"cannot trace a graph beside symmetric memory: {why}")
    _state.unseen_graph = why


def note_heap() -> None:
    if why := _state.unseen_graph:
        raise BackendUnavailableError(f"cannot use symmetric memory beside a traced graph: {why}")
    _state.has_heap = True

"""Searches the interpreter's objects for what holds some buffers.

The search goes breadth first from the user's variables, then from the libraries', so that each
holder gets the shortest path from the most familiar name. A tensor that it does not reach belongs
to a reference cycle or to native code; following references backwards tells which.
"""

import collections
import contextlib
import dataclasses
import gc
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from .._base import _C, compat
from .._base.extension import PACKAGE
from . import paths, references, storages
from .paths import Hop
from .references import Kind

_PATHS_FOR_A_BUFFER = 4
_UNSEEN = "something that Python cannot see"

_PLUMBING = (dict, list, tuple, types.CellType, collections.OrderedDict, types.TracebackType)


@dataclasses.dataclass
class Holders:
    """What was found for one buffer. It is text alone, so it keeps nothing alive."""

    #: Each is the lines of one path, to follow "held by".
    paths: list[list[str]] = dataclasses.field(default_factory=list)
    #: The ``id`` of each storage or handle that was found: those are what hold leases.
    leases: set[int] = dataclasses.field(default_factory=set)
    #: Whether there were more paths than these.
    more: bool = False


#: Variables, the words for them, and the file of their code.
Root = tuple[dict[str, Any], Hop, str]


def find(wanted: Collection[int]) -> dict[int, Holders]:
    def search(with_hooks: bool) -> tuple[dict[int, Holders], bool]:
        # In this order, so that the list of objects has none of the search's own.
        frames, everything = list(_variables_of_running_frames()), gc.get_objects()
        return _Search(everything, wanted, with_hooks).run(frames)

    with compat.without_torch_function(), compat.without_torch_dispatch():
        found, met_hooks = search(with_hooks=False)
        # Looking into a node's hooks leaves it an empty table, so that is a last resort.
        return search(with_hooks=True)[0] if met_hooks else found


class _Search:
    """Objects are keyed by ``id``, and held in ``objects`` so that no id is reused."""

    def __init__(self, everything: list[Any], wanted: Collection[int], with_hooks: bool) -> None:
        self.everything = everything
        self.with_hooks = with_hooks
        self.found = {buffer: Holders() for buffer in wanted}
        self.met_hooks = False
        self.kinds: dict[int, Kind] = {}
        self.objects: list[object] = []
        self.parents: dict[int, object] = {}
        self.roots: dict[int, Hop] = {}
        #: For each object that owns a wanted buffer: the buffer, words for it, and its lease.
        self.targets: dict[int, tuple[int, str, int]] = {}
        self.arrivals: list[tuple[object, object]] = []

    def run(self, frames: list[Root]) -> tuple[dict[int, Holders], bool]:
        for roots in self.gather_roots(frames):
            self.spread(roots)
        for parent, target in self.arrivals:
            self.add_path(parent, target)
        self.search_unnamed()
        return self.found, self.met_hooks

    def gather_roots(self, frames: list[Root]) -> tuple[list[object], list[object]]:
        libraries = (
            *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
            *(PACKAGE, os.path.dirname(torch.__file__), "<frozen"),
        )
        tiers: tuple[list[object], list[object]] = [], []

        def add(variables: dict[str, Any], hop: Hop, file: object) -> None:
            if id(variables) not in self.roots:
                self.roots[id(variables)] = hop
                self.parents[id(variables)] = None
                tiers[type(file) is not str or file.startswith(libraries)].append(variables)

        for root in frames:
            add(*root)
        for name, module in sys.modules.copy().items():
            if issubclass(type(module), types.ModuleType):
                self.parents[id(module)] = None
                variables = vars(types.ModuleType)["__dict__"].__get__(module)
                file = name if name == "__main__" else variables.get("__file__")
                add(variables, paths.global_in(variables), file)
        self.objects += tiers
        return tiers

    def kind_of(self, thing: object) -> Kind:
        cls = type(thing)
        if (kind := self.kinds.get(id(cls))) is None:
            kind = self.kinds[id(cls)] = references.kind_of(cls)
        return kind

    def held_by(self, holder: object) -> list[Any]:
        held = gc.get_referents(holder)
        if (kind := self.kind_of(holder)) is not Kind.OTHER:
            held += [
                each for _, each in references.hidden(holder, kind, with_hooks=self.with_hooks)
            ]
        return held

    def consider(self, thing: Any, kind: Kind) -> None:
        if kind is Kind.HANDLE:
            with contextlib.suppress(RuntimeError):  # It is stale in a forked child.
                if (own := _C.locate(thing.buffer_ptrs[thing.rank])) and own.id in self.found:
                    self.targets[id(thing)] = own.id, "a handle from torch's rendezvous", id(thing)
        elif kind is Kind.TENSOR or kind is Kind.STORAGE:
            storage = storages.storage_of(thing) if kind is Kind.TENSOR else thing
            if storage is None or not (place := storages.identify(storage)):
                return
            if place.buffer in self.found:
                words = place.kind or _words_for(thing, storage)
                self.targets[id(thing)] = place.buffer, words, id(storage)

    def spread(self, roots: list[object]) -> None:
        parents, targets, kinds = self.parents, self.targets, self.kinds
        leaf, other = Kind.LEAF, Kind.OTHER
        queue = list(roots)
        self.objects.append(queue)
        for holder in queue:
            plain = kinds.get(id(type(holder))) is other
            for held in gc.get_referents(holder) if plain else self.held_by(holder):
                if type(held) is str or held is None:  # Half of all references.
                    continue
                if (key := id(held)) not in parents:
                    kind = kinds.get(id(type(held))) or self.kind_of(held)
                    if kind is leaf:
                        continue
                    parents[key] = holder
                    queue.append(held)
                    if kind is not other:
                        self.consider(held, kind)
                if key in targets:
                    self.arrivals.append((holder, held))

    def report(self, target: object, lines: Callable[[], list[str]]) -> None:
        buffer, view, lease = self.targets[id(target)]
        holders = self.found[buffer]
        holders.leases.add(lease)
        if len(holders.paths) == _PATHS_FOR_A_BUFFER:
            holders.more = True
        elif path := lines():
            path[-1] += f" ({view})" if view else ""
            if path not in holders.paths:
                holders.paths.append(path)

    def is_part_of(self, holder: object, target: object) -> bool:
        """A view's reference to its base or its storage is not another holder."""
        return self.targets.get(id(holder), (0,))[0] == self.targets[id(target)][0]

    def add_path(self, parent: object, target: object) -> None:
        def lines() -> list[str]:
            chain: list[Any] = [target, parent]
            while (above := self.parents[id(chain[-1])]) is not None:
                chain.append(above)
            variables, *chain = reversed(chain)
            names = paths.names_of(chain[0], variables) or ["?"]
            name = ", ".join(names[:_PATHS_FOR_A_BUFFER]) if len(chain) == 1 else names[0]
            first = dataclasses.replace(self.roots[id(variables)], expression=name)
            return paths.spell(first, chain, with_hooks=self.with_hooks)

        if self.is_part_of(parent, target):
            self.found[self.targets[id(target)][0]].leases.add(self.targets[id(target)][2])
        else:
            self.report(target, lines)

    def search_unnamed(self) -> None:
        rest = [thing for thing in self.everything if id(thing) not in self.parents]
        known = {id(thing) for thing in rest}
        below: dict[int, list[object]] = collections.defaultdict(list)
        above: dict[int, list[object]] = collections.defaultdict(list)
        for holder in rest:
            self.consider(holder, self.kind_of(holder))
            for held in self.held_by(holder):
                if id(held) not in self.parents and self.kind_of(held) is not Kind.LEAF:
                    below[id(holder)].append(held)
                    above[id(held)].append(holder)
                    if id(held) not in known:
                        known.add(id(held))
                        rest.append(held)
        for target in rest:
            if id(target) in self.targets and not all(
                self.is_part_of(holder, target) for holder in above[id(target)]
            ):
                self.report(target, lambda: self.unnamed_path(target, above, below))  # noqa: B023

    def unnamed_path(
        self, target: object, above: dict[int, list[object]], below: dict[int, list[object]]
    ) -> list[str]:
        # Climb until everything above `top` is below it as well: that is a cycle, or `top` alone.
        top = target
        while True:
            ancestors, descendants = _reach(top, above), _reach(top, below)
            higher = [each for key, (each, _) in ancestors.items() if key not in descendants]
            if not higher:
                break
            top = higher[-1]

        if not ancestors:
            chain = _route(top, target, below)
            if not references.is_hook_table(top):
                lines = paths.spell(Hop(paths.noun(top)), chain, with_hooks=self.with_hooks)
                return [f"{_UNSEEN}, which refers to", *lines]
            self.met_hooks = True
            hook = Hop(f"autograd hook {paths.noun(chain[1])}")
            lines = paths.spell(hook, chain[1:], with_hooks=self.with_hooks)
            return ["an autograd graph whose owner Python cannot see", *lines]

        # Nearest to the memory first.
        cycle = [target] if id(target) in ancestors else []
        cycle += [each for key, (each, _) in _reach(target, above).items() if key in ancestors]
        hooks = [
            hook
            for table in filter(references.is_hook_table, cycle)
            if any(self.kind_of(owner) in (Kind.TENSOR, Kind.NODE) for owner in above[id(table)])
            for hook in below[id(table)]
            if id(hook) in ancestors
        ]
        telling = [each for each in cycle if not any(type(each) is cls for cls in _PLUMBING)]
        start = (hooks or telling or cycle)[0]
        name = f"{'autograd hook ' if hooks else ''}{paths.noun(start)}"
        loop = paths.spell(Hop(name), _route(start, start, below), with_hooks=self.with_hooks)
        loop[-1] += ", which closes the cycle"
        lines = ["a reference cycle that no variable leads to", *loop]
        if start is not target:
            way = paths.spell(Hop(name), _route(start, target, below), with_hooks=self.with_hooks)
            lines += [
                f"{'the hook' if hooks else name} holds the memory through {way[1]}",
                *way[2:],
            ]
        return lines


def _words_for(owner: torch.Tensor | torch.UntypedStorage, storage: torch.UntypedStorage) -> str:
    if not isinstance(owner, torch.Tensor):
        return "its storage"
    partial = owner.numel() * owner.element_size() < storage.nbytes()
    return "a view" if partial or compat.is_view(owner) else ""


def _variables_of_running_frames() -> Iterator[Root]:
    for innermost in list(compat.frames_by_thread().values()):
        frame: types.FrameType | None = innermost
        while frame is not None:
            file = frame.f_code.co_filename
            # symmem's frames hold only what the user passed or, in a decorator, what was returned.
            if not file.startswith(PACKAGE):
                if frame.f_locals is not frame.f_globals:
                    yield references.variables_of(frame), paths.local(frame), file
                yield frame.f_globals, paths.global_in(frame.f_globals), file
            elif "return_value" in frame.f_code.co_varnames:
                result = references.variables_of(frame).get("return_value")
                yield {"return_value": result}, paths.local(frame), file
            frame = frame.f_back
    del innermost  # It may be this very frame, and so close a cycle.


def _reach(start: object, edges: dict[int, list[object]]) -> dict[int, tuple[object, object]]:
    """What one or more edges lead to, nearest first, each with the object that it came from."""
    reached: dict[int, tuple[object, object]] = {}
    queue = [start]
    for source in queue:
        neighbours: Iterable[object] = edges.get(id(source), ())
        for each in neighbours:
            if id(each) not in reached:
                reached[id(each)] = each, source
                queue.append(each)
    return reached


def _route(start: object, end: object, edges: dict[int, list[object]]) -> list[object]:
    """The shortest chain of one or more edges."""
    reached = _reach(start, edges)
    chain = [end, reached[id(end)][1]]
    while chain[-1] is not start:
        chain.append(reached[id(chain[-1])][1])
    return chain[::-1]

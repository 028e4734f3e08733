"""Searches the interpreter's objects for what holds some buffers, in time linear in their number.

The search goes breadth first from the user's variables, then from the libraries', so that each
holder gets the shortest path from the most familiar name. A tensor that it does not reach belongs
to a reference cycle or to native code; following references backwards tells which.
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import math
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch

from .._base import _C, compat
from .._base.extension import PACKAGE
from . import branches, cycles, frames, graphs, paths, references, storages
from .libraries import is_library
from .paths import Hop
from .references import ObjectKind

T = TypeVar("T")

UNSEEN = "something that Python cannot see"

#: Looking these up in their enum would take much of the time for each object.
_TENSOR, _STORAGE = ObjectKind.TENSOR, ObjectKind.STORAGE
_PATHS_FOR_A_BUFFER = 4
#: Of the tensors and storages that no variable leads to, about this many are followed backwards.
_MOST_UNNAMED = 2000
_PLUMBING = (dict, list, tuple, types.CellType, collections.OrderedDict, types.TracebackType)
#: In symmem's own frames, only these are worth a name: a decorated function's result, and a step.
_OWN_VARIABLES = ("return_value", "step")


@dataclasses.dataclass
class Paths:
    """What was found for one buffer."""

    #: Each path is a list of lines, of which the first follows "held by".
    paths: list[list[str]]
    #: Whether there were more paths than these.
    more: bool
    #: How many storages and handles were found: those are what hold leases.
    leases: int


@dataclasses.dataclass
class NamedHolder:
    #: This gives a line to follow "held by". It is slow, so it is called only for those shown.
    name: Callable[[], str]
    buffers: list[int]


#: A root is some variables, the words for them, and the file of their code.
_Root = tuple[dict[str, Any], Hop, str]


def search(wanted: Collection[int], read: Callable[["HolderSearch"], T], *, thorough: bool) -> T:
    """Searches, and returns what ``read`` finds. That must keep no object of the search alive.

    Unless ``thorough``, it stops once the user's variables have led to every buffer.
    """

    def run(with_hooks: bool) -> HolderSearch:
        if not wanted:
            return HolderSearch(wanted, with_hooks)
        # The objects are listed before the search exists, so that none of its own is among them.
        roots, everything = list(_variables_of_running_frames()), gc.get_objects()
        found = HolderSearch(wanted, with_hooks)
        found.run(roots, everything, thorough)
        return found

    with cycles.without_collector, compat.without_torch_function(), compat.without_torch_dispatch():
        found = run(with_hooks=False)
        if found.met_hooks:  # Hooks come last: looking leaves each node an empty table of them.
            del found
            found = run(with_hooks=True)
        try:
            return read(found)
        finally:
            del found


class HolderSearch:
    """Objects are keyed by ``id``, and held in ``_objects`` so that no id is reused."""

    def __init__(self, wanted: Collection[int], with_hooks: bool) -> None:
        self.met_hooks = False
        #: Whether no collection could help: the user's variables lead to every buffer, or a
        #: cycle of the user's holds one.
        self.blames_the_user = False
        #: Whether there were so many that only a sample of the unnamed holders was looked for.
        self.is_sampled = False
        self._with_hooks = with_hooks
        self._kinds: dict[int, ObjectKind] = {}
        self._objects: list[object] = []
        self._nodes: list[object] = []
        #: The object that each was first reached from; ``None`` where a path starts.
        self._parents: dict[int, object] = {}
        self._roots: dict[int, Hop] = {}
        #: The words for each object that is a path's start in a cycle.
        self._cycles: dict[int, str] = {}
        #: The references among the objects that no variable leads to.
        self._below: dict[int, list[object]] = collections.defaultdict(list)
        #: For each object that owns a wanted buffer: the buffer, and its lease.
        self._targets: dict[int, tuple[int, int]] = {}
        #: For each buffer: the owners that were reached, each with the object that refers to it.
        self._arrivals: dict[int, list[tuple[object, object]]] = {each: [] for each in wanted}

    def run(self, roots: list[_Root], everything: list[Any], thorough: bool) -> None:
        users, libraries = self._gather_roots(roots)
        self._spread(users, thorough)
        self.blames_the_user = all(self._arrivals.values())
        if thorough or not self.blames_the_user:
            self._spread(libraries, thorough=True)
            self._search_unnamed([each for each in everything if id(each) not in self._parents])
        references.keep_destructible(self._nodes)

    def paths(self, buffer: int) -> Paths:
        arrivals = self._arrivals[buffer]
        found = Paths([], False, len({self._targets[id(target)][1] for _, target in arrivals}))
        for parent, target in self._references_to(buffer)[: 4 * _PATHS_FOR_A_BUFFER]:
            if len(found.paths) == _PATHS_FOR_A_BUFFER:
                found.more = True
                break
            lines = self._spell(self._chain_to(target, parent))
            lines[-1] += f" ({view})" if (view := _words_for(target)) else ""
            if lines not in found.paths:
                found.paths.append(lines)
        return found

    def _chain_to(self, target: object, parent: object) -> list[Any]:
        chain = [target]
        while parent is not None:
            chain.append(parent)
            parent = self._parents[id(parent)]
        return chain[::-1]

    def is_compilers(self, buffer: int) -> bool:
        """Whether the buffer is held only by what ``torch.compile`` keeps with its code."""

        def starts_there(top: Any, value: object = None, *_: object) -> bool:
            return id(top) in self._roots and compat.is_compilers(top, paths.names_of(value, top))

        chains = [self._chain_to(target, parent) for parent, target in self._references_to(buffer)]
        return bool(chains) and all(starts_there(*chain[:2]) for chain in chains)

    def holders(self, buffers: Collection[int]) -> list[NamedHolder]:
        """Gives each buffer to one holder. A buffer to which no path leads is left out."""
        arrivals = {buffer: self._references_to(buffer) for buffer in buffers}
        # The newest item of a list often has a second name, such as `self.last`.
        shares = collections.Counter(id(pair[0]) for pairs in arrivals.values() for pair in pairs)
        chosen = {
            buffer: max(pairs, key=lambda pair: shares[id(pair[0])]) if pairs[1:] else pairs[0]
            for buffer, pairs in arrivals.items()
            if pairs
        }
        for parent, target in chosen.values():
            if parent is not self._parents[id(target)]:
                self._reparent(target, parent)  # What the target itself holds goes with it.
        owned = {id(target): buffer for buffer, (_, target) in chosen.items()}
        children: dict[int, list[object]] = collections.defaultdict(list)
        tops, linked = [], set()

        def link(thing: object, parent: object) -> None:
            while id(thing) not in linked:
                linked.add(id(thing))
                if parent is None:
                    tops.append(thing)
                    break
                children[id(parent)].append(thing)
                thing, parent = parent, self._parents[id(parent)]

        for parent, _ in chosen.values():  # Parents go first: one target may lead to another.
            if parent is not None:
                link(parent, self._parents[id(parent)])
        for parent, target in chosen.values():
            link(target, parent)

        def gather(top: object, others: Collection[int]) -> list[int]:
            queue = [top]
            for thing in queue:
                if below := children.get(id(thing)):
                    queue += [each for each in below if id(each) not in others]
            return [owned[id(each)] for each in queue if id(each) in owned]

        found: list[NamedHolder] = []
        unnamed: dict[str, list[int]] = collections.defaultdict(list)
        for top in tops:
            if id(top) not in self._roots:  # Each step leaves a cycle of its own.
                unnamed[self._name_unnamed(top, children)] += gather(top, ())
                continue
            for value in children[id(top)]:
                divided = list(branches.divide(value, children))
                ends = {id(chain[-1]) for chain, _ in divided}
                for chain, ending in divided:
                    if held := gather(chain[-1], ends):
                        name = functools.partial(self._name, [top, *chain], ending)
                        found.append(NamedHolder(name, held))
        return found + [NamedHolder(name.__str__, held) for name, held in unnamed.items()]

    def _reparent(self, thing: object, parent: object) -> None:
        above = parent
        while above is not None and above is not thing:
            above = self._parents[id(above)]
        if above is None:
            self._parents[id(thing)] = parent

    def _gather_roots(self, running: list[_Root]) -> tuple[list[object], list[object]]:
        tiers: tuple[list[object], list[object]] = [], []

        def add(variables: dict[str, Any], hop: Hop, file: object) -> None:
            if id(variables) not in self._roots:
                self._roots[id(variables)] = hop
                self._parents[id(variables)] = None
                tiers[type(file) is not str or is_library(file)].append(variables)

        for root in running:
            add(*root)
        for name, module in sys.modules.copy().items():
            if issubclass(type(module), types.ModuleType):
                self._parents[id(module)] = None
                variables = vars(types.ModuleType)["__dict__"].__get__(module)
                file = name if name == "__main__" else variables.get("__file__")
                add(variables, paths.global_in(variables), file)
        self._objects += tiers
        return tiers

    def _kind_of(self, thing: object) -> ObjectKind:
        cls = type(thing)
        if (kind := self._kinds.get(id(cls))) is None:
            kind = self._kinds[id(cls)] = references.kind_of(cls)
        return kind

    def _held_by(self, holder: Any) -> list[Any]:
        held = gc.get_referents(holder)
        if (kind := self._kind_of(holder)) is _TENSOR:
            held += references.of_tensor(holder)  # There may be very many, so this has no names.
        elif kind is not ObjectKind.OTHER:
            held += [
                each for _, each in references.hidden(holder, kind, with_hooks=self._with_hooks)
            ]
        return held

    def _consider(self, thing: Any, kind: ObjectKind) -> None:
        if kind is _TENSOR or kind is _STORAGE:
            storage = thing if kind is _STORAGE else storages.storage_of(thing)
            if storage is not None and (buffer := storages.buffer_of(storage)) in self._arrivals:
                self._targets[id(thing)] = self._targets[id(storage)] = buffer, id(storage)
        elif kind is ObjectKind.NODE:
            self._nodes.append(thing)
        elif kind is ObjectKind.HANDLE:
            with contextlib.suppress(RuntimeError):  # It is stale in a forked child.
                if (own := _C.locate(thing.buffer_ptrs[thing.rank])) and own.id in self._arrivals:
                    self._targets[id(thing)] = own.id, id(thing)

    def _spread(self, roots: list[object], thorough: bool) -> None:
        """Among very many buffers, one holder for each is enough, unless it is ``thorough``."""
        parents, targets, kinds = self._parents, self._targets, self._kinds
        leaf, other = ObjectKind.LEAF, ObjectKind.OTHER
        queue = list(roots)
        self._objects.append(queue)
        are_many = len(self._arrivals) > _MOST_UNNAMED
        unreached = {buffer for buffer, arrivals in self._arrivals.items() if not arrivals}
        for holder in queue:
            if are_many and not thorough and not unreached:
                return
            plain = (kind := kinds.get(id(type(holder)))) is other or kind is _STORAGE
            referents = gc.get_referents(holder) if plain else self._held_by(holder)
            if are_many and kind is _TENSOR and id(holder) in targets:
                parents.setdefault(id(referents.pop()), holder)  # It stands for its storage.
            for held in referents:
                if type(held) is str or held is None:  # Half of all references.
                    continue
                if (key := id(held)) not in parents:
                    kind = kinds.get(id(type(held))) or self._kind_of(held)
                    if kind is leaf:
                        continue
                    parents[key] = holder
                    queue.append(held)
                    if kind is not other and key not in targets:
                        self._consider(held, kind)
                if key in targets:
                    self._arrivals[buffer := targets[key][0]].append((holder, held))
                    unreached.discard(buffer)

    def _references_to(self, buffer: int) -> list[tuple[object, object]]:
        return [pair for pair in self._arrivals[buffer] if not self._is_part_of(pair[0], buffer)]

    def _is_part_of(self, holder: object, buffer: int) -> bool:
        """A view's reference to its base or its storage is not another holder."""
        return self._targets.get(id(holder), (0,))[0] == buffer

    def _search_unnamed(self, rest: list[Any]) -> None:
        parents, below = self._parents, self._below
        self._objects.append(rest)
        # Among very many, a tensor stands for its storage. That halves the references to follow.
        if are_many := sum(not each for each in self._arrivals.values()) > _MOST_UNNAMED:
            rest = [each for each in rest if type(each) is not torch.UntypedStorage]
            self._objects.append(rest)
        known, kinds = set(map(id, rest)), self._kinds
        leaf, other = ObjectKind.LEAF, ObjectKind.OTHER
        above: dict[int, list[object]] = collections.defaultdict(list)
        for holder in rest:
            if (kind := kinds.get(id(type(holder))) or self._kind_of(holder)) is leaf:
                continue
            if kind is not other and id(holder) not in self._targets:
                self._consider(holder, kind)
            plain = kind is other or kind is _STORAGE
            referents = gc.get_referents(holder) if plain else self._held_by(holder)
            if are_many and kind is _TENSOR and id(holder) in self._targets:
                referents.pop()  # That is its storage.
            for held in referents:
                if held is None or (key := id(held)) in parents:
                    continue
                if (kinds.get(id(type(held))) or self._kind_of(held)) is not leaf:
                    below[id(holder)].append(held)
                    above[key].append(holder)
                    if key not in known:
                        known.add(key)
                        rest.append(held)
        targets = [each for each in rest if id(each) in self._targets]
        sample = targets[:: 1 + len(targets) // _MOST_UNNAMED]
        self.is_sampled = are_many or len(sample) < len(targets)
        nearest_first = [*sample, *(each for each, _ in graphs.reach(sample, above).values())]
        distances = {id(each): -at for at, each in enumerate(reversed(nearest_first))}

        # A path starts where nothing else refers to it: in a cycle, or at what native code holds.
        in_cycles, alone = [], []
        for component in graphs.components(sample, above):
            members = set(map(id, component))
            if all(id(holder) in members for each in component for holder in above[id(each)]):
                if graphs.is_cycle(component, above):
                    component.sort(key=lambda each: distances[id(each)])
                    in_cycles.append(self._start_in(component, above))
                else:
                    alone += component
        self.met_hooks = any(map(references.is_hook_table, alone))
        parents.update(dict.fromkeys(map(id, in_cycles + alone)))
        for queue in (in_cycles, alone):
            for holder in queue:
                for held in below.get(id(holder), ()):
                    if (self.is_sampled or id(held) in distances) and id(held) not in parents:
                        parents[id(held)] = holder
                        queue.append(held)
        for target in (each for each in targets if id(each) in parents):
            buffer = self._targets[id(target)][0]
            if not all(self._is_part_of(holder, buffer) for holder in above[id(target)]):
                self._arrivals[buffer].append((parents[id(target)], target))

    def _start_in(self, cycle: list[object], above: graphs.Edges) -> object:
        """Chooses the member that says the most about who made the cycle."""
        members = set(map(id, cycle))
        hooks = [
            hook
            for table in filter(references.is_hook_table, cycle)
            if any(self._kind_of(owner) in references.HAVE_HOOKS for owner in above[id(table)])
            for hook in self._below[id(table)]
            if id(hook) in members
        ]
        users = cycles.users_part(cycle, self._below)
        self.blames_the_user |= bool(users)
        own = users or cycle
        telling = [each for each in own if not any(type(each) is cls for cls in _PLUMBING)]
        start = (hooks or telling or own)[0]
        self._cycles[id(start)] = f"{'autograd hook ' if hooks else ''}{paths.noun(start)}"
        return start

    def _spell(self, chain: list[Any], ending: str = "") -> list[str]:
        spell = functools.partial(paths.spell, with_hooks=self._with_hooks, ending=ending)
        top, rest = chain[0], chain[1:]
        if root := self._roots.get(id(top)):
            names = paths.names_of(rest[0], top) or ["?"]
            name = ", ".join(names[:_PATHS_FOR_A_BUFFER]) if len(rest) == 1 else names[0]
            return spell(dataclasses.replace(root, expression=names[0] if ending else name), rest)
        if (name := self._cycles.get(id(top), "")) == "":
            if not references.is_hook_table(top):
                return [f"{UNSEEN}, which refers to", *spell(Hop(paths.noun(top)), chain)]
            lines = spell(Hop(f"autograd hook {paths.noun(rest[0])}"), rest)
            return ["an autograd graph whose owner Python cannot see", *lines]
        loop = spell(Hop(name), graphs.shortest_loop(top, self._below))
        loop[-1] += ", which closes the cycle"
        lines = ["a reference cycle that no variable leads to", *loop]
        if way := spell(Hop(name), chain)[1:]:
            subject = "the hook" if name.startswith("autograd hook ") else name
            lines += [f"{subject} holds the memory through {way[0]}", *way[1:]]
        return lines

    def _name(self, chain: list[object], ending: str) -> str:
        if len(chain) > 2 and paths.is_namespace(chain[-1], chain[-2]):
            chain = chain[:-1]
        first, *rest = self._spell(chain, ending)
        return " -> ".join([first, *(rest if len(rest) < 2 else ["...", rest[-1]])])

    def _name_unnamed(self, top: object, children: graphs.Edges) -> str:
        if id(top) in self._cycles:
            return f"a reference cycle through {self._cycles[id(top)]}"
        if references.is_hook_table(top):
            return f"autograd hook {paths.noun(children[id(top)][0])}"
        return f"{UNSEEN}, which refers to {paths.noun(top)}"


def _words_for(owner: Any) -> str:
    kind = references.kind_of(type(owner))
    if kind is ObjectKind.HANDLE:
        return "a handle from torch's rendezvous"
    storage = storages.storage_of(owner) if kind is ObjectKind.TENSOR else owner
    if storage is None:  # Another thread has changed it.
        return ""
    if (place := storages.identify(storage)) and place.kind:
        return place.kind
    if kind is ObjectKind.STORAGE:
        return "its storage"
    shape, dtype = storages.shape_and_dtype(owner)
    partial = math.prod(shape) * dtype.itemsize < storage.nbytes()
    return "a view" if partial or compat.is_view(owner) else ""


def _variables_of_running_frames() -> Iterator[_Root]:
    for frame in frames.running():
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE):
            yield frames.variables_of(frame), paths.local(frame), file
            yield frame.f_globals, paths.global_in(frame.f_globals), file
        elif names := [name for name in _OWN_VARIABLES if name in frame.f_code.co_varnames]:
            variables = frames.variables_of(frame)
            yield {name: variables.get(name) for name in names}, paths.local(frame), file

"""Searches in a graph of objects, each in linear time and without recursion.

Objects are compared by ``id``, since their own ``==`` and ``hash`` are the user's code.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

#: This maps an object's ``id`` to the objects that it leads to.
Edges = Mapping[int, Sequence[object]]


def reach(starts: Iterable[object], edges: Edges) -> dict[int, tuple[object, object]]:
    """Finds what one or more edges lead to, nearest first, each with the object before it."""
    reached: dict[int, tuple[object, object]] = {}
    queue = list(starts)
    for source in queue:
        for each in edges.get(id(source), ()):
            if id(each) not in reached:
                reached[id(each)] = each, source
                queue.append(each)
    return reached


def shortest_loop(start: object, edges: Edges) -> list[object]:
    """The shortest chain from an object that is in a cycle back to that object."""
    reached = reach([start], edges)
    chain = [start, reached[id(start)][1]]
    while chain[-1] is not start:
        chain.append(reached[id(chain[-1])][1])
    return chain[::-1]


def components(starts: Iterable[object], edges: Edges) -> Iterator[list[object]]:
    """Yields the strongly connected components, by Tarjan's algorithm."""
    done = 1 << 62
    lowest: dict[int, int] = {}  # The earliest place on `pending` that each is known to lead to.
    pending: list[object] = []
    calls: list[tuple[int, int, Iterator[object]]] = []

    def enter(thing: object) -> None:
        lowest[id(thing)] = len(pending)
        calls.append((id(thing), len(pending), iter(edges.get(id(thing), ()))))
        pending.append(thing)

    for start in starts:
        if id(start) not in lowest:
            enter(start)
        while calls:
            key, place, successors = calls[-1]
            for each in successors:
                if id(each) not in lowest:
                    enter(each)
                    break
                lowest[key] = min(lowest[key], lowest[id(each)])
            else:
                calls.pop()
                if lowest[key] < place:
                    caller = calls[-1][0]
                    lowest[caller] = min(lowest[caller], lowest[key])
                else:
                    component = pending[place:]
                    del pending[place:]
                    for member in component:
                        lowest[id(member)] = done
                    yield component


def is_cycle(component: Sequence[object], edges: Edges) -> bool:
    first = component[0]
    return len(component) > 1 or any(each is first for each in edges.get(id(first), ()))

"""Says how to mend a race.

If flags lead from one access to the other but fail to order them, the advice is to mend those. A
barrier is proposed only where nothing shows that one rank is waiting for the other.
"""

from collections.abc import Iterator, Reversible

from ..events import (
    ACQUIRES,
    ADD,
    ATOMIC,
    FROM_FIRST_CALL,
    LOADS,
    ONE_PROGRAM,
    ONE_RANK,
    POLL,
    RELEASES,
    SET,
    UNTIL_QUIET,
    UNTIL_WAITED,
    WHILE_EXPORTED,
    WRITE,
    Label,
)
from .accesses import Access, Race, needs_only_scope
from .actors import Actors
from .clocks import Clock, Stamp
from .flags import Handover
from .timelines import Reach, scope_between
from .words import StrongAccess

#: The search for a chain of flags gives up after it has followed this many.
_MOST_FOLLOWED = 256
_ORDERS = {"acquire": ACQUIRES, "release": RELEASES}


def on_flags(race: Race, clock: Clock, handovers: Reversible[Handover]) -> str | None:
    """How to mend the flags, if any, that should have put ``race.one`` before ``clock``."""
    one, other = race.one, race.other
    if needs_only_scope(one, other):
        needed = scope_between(one.rank, other.rank)
        narrow = (each.label for each in (one, other) if each.scope < needed)
        return " and ".join(dict.fromkeys(_widen(label, needed) for label in narrow))
    chain = _chain(one.context.issued, clock, handovers)
    if chain is None or ((one.kind | other.kind) & SET and (one.kind | other.kind) & ADD):
        return None
    # An update that passes a release on needs only the scope for that.
    writes = (each.sequence.last for each in chain[1:])
    updates = {
        each.read.label
        for each, write in zip(chain, writes, strict=False)
        if write and write.label == each.read.label
    }
    steps = [step for handover in chain for step in _flaws_of(handover, updates)]
    if one.label[2] == UNTIL_QUIET and not _a_fence_would_do(one, chain):
        steps = [step for step in steps if not step.startswith("fence()")]
        steps.insert(0, _complete(one))
    return ", and ".join(dict.fromkeys(steps)) or None


def _chain(start: Stamp, clock: Clock, handovers: Reversible[Handover]) -> list[Handover] | None:
    """The handovers, earliest first, that would put ``start`` before the clock if sound."""
    if clock.covers(start):
        return []
    reached: list[tuple[Clock, list[Handover]]] = [(clock, [])]
    for handover in reversed(handovers):
        later = next((each for each in reached if each[0].covers(handover.stamp)), None)
        if later is not None:
            chain, past = [_as_known_to(later[0], handover), *later[1]], handover.sequence.past
            if past.covers(start):
                return chain
            reached.append((past, chain))
            if len(reached) > _MOST_FOLLOWED:
                break
    return None


def _as_known_to(clock: Clock, handover: Handover) -> Handover:
    """Leaves out a fence after the read, if that came too late for the clock."""
    read = handover.read
    if read.reach.since and not clock.covers(read.reach.since):
        return handover._replace(read=read.with_reach(Reach(ONE_PROGRAM)))
    return handover


def _flaws_of(handover: Handover, updates: set[Label]) -> Iterator[str]:
    read, sequence = handover.read, handover.sequence
    assert sequence.last
    writes = [*sequence.narrow.values(), sequence.last]
    for write in writes:
        needed = scope_between(write.agent.rank, read.agent.rank)
        yield from _flaws(write, needed, None if write.label in updates else "release")
    needed = max(scope_between(write.agent.rank, read.agent.rank) for write in writes)
    yield from _flaws(read, needed, None if read.label in updates else "acquire")


def _flaws(access: StrongAccess, needed: int, order: str | None) -> Iterator[str]:
    name, site, _ = access.label
    if access.scope < needed:
        yield _widen(access.label, needed)
    if not order or access.reach.scope >= needed or access.effect & _ORDERS[order]:
        return
    if access.reach.fence:
        yield _widen(access.reach.fence, needed)
    elif order == "acquire":
        yield f'an atomic with sem="acquire" at {site}, or a fence after it'
    elif access.effect & LOADS or name == "tl.atomic_store":
        yield f'sem="release" at {site}, or a fence before it'
    else:
        yield f"fence() before the {name} at {site}"


def _widen(label: Label, scope: int) -> str:
    return f'scope="{"gpu" if scope == ONE_RANK else "sys"}" at {label[1]}'


def _a_fence_would_do(transfer: Access, chain: list[Handover]) -> bool:
    """Whether the transfer is a put that lacks only a fence before a signal to the same rank."""
    signal = chain[0].sequence.last if chain else None
    return (
        signal is not None
        and not signal.effect & LOADS
        and transfer.kind & WRITE != 0
        and signal.owner == transfer.buffer[0]
        and signal.reach.fence is None
        and transfer.label[0] != "get_nbi"
    )


def _complete(transfer: Access) -> str:
    name, site, _ = transfer.label
    if name == "get_nbi":
        return f"quiet() after the {name} at {site}"
    return (
        f"quiet() after the {name} at {site}, or fence() if only a write to rank "
        f"{transfer.buffer[0]} must follow it"
    )


def awaits(access: Access, other: Access) -> bool:
    """Whether both are in kernels, and the access follows a wait that the other does not."""
    wait = access.context.last_wait
    in_a_kernel = other.context.place.launch is not None
    return in_a_kernel and wait is not None and wait != other.context.last_wait


def on_streams(race: Race, clock: Clock, earlier: Actors, later: Actors) -> str | None:
    """The wait that is missing, if the two ranks are ordered, but through another stream."""
    one, other = race.one, race.other
    if one.rank == other.rank:
        return None
    source, target = one.context.place.stream, other.context.place.stream
    for each in earlier.releases if source else ():
        if each.serial > one.serial and each.stream != source and clock.covers(each.stamp):
            return _wait_for(source, each.stream, f"the {each.label[0]} at {each.label[1]}")
    informed = (each for each in later.streams_after(one.stamp) if each != target)
    return next((_wait_for(each, target, other.label[1]) for each in informed), None)


def _wait_for(stream: str | None, waiter: str | None, moment: str) -> str:
    if waiter is None:
        return f"synchronize with {stream} before {moment}"
    return f"wait_stream, so that {waiter} waits for {stream} before {moment}"


def in_general(first: Access, second: Access) -> str:
    """``first`` is the access that seems to have been meant to come first."""
    name, site, lasts = first.label
    later, kinds = second.label[1], first.kind | second.kind
    for call, other in ((first, second), (second, first)):
        if call.label[2] == WHILE_EXPORTED:
            return (
                f"the check cannot see when the {call.label[0]} export from {call.label[1]} is "
                "used, so export a clone(), or drop the export before the ranks next synchronize"
            )
        if call.label[2] == FROM_FIRST_CALL:
            return (
                f"barrier_all(), or a barrier on the host, between {other.label[1]} and the "
                f"{call.label[0]} at {call.label[1]}"
            )
        in_turn = (
            call.rank == other.rank and call.context.place.stream == other.context.place.stream
        )
        if call.label[2] == UNTIL_WAITED and in_turn:
            return f"wait for the {call.label[0]} before {other.label[1]}"
    if kinds & SET and kinds & ADD:
        return (
            "a set can erase an add: add at both lines, give each a word of its own, or order them"
        )
    wait = second.context.last_wait if awaits(second, first) else None
    in_one_kernel = first.context.place.launch == second.context.place.launch
    if first.rank == second.rank and not (wait and in_one_kernel):
        return _within_a_rank(first, second)
    for read, write in ((first, second), (second, first)):
        if read.kind & POLL:
            return f"a signal or an atomic at {write.label[1]}, since {read.label[1]} waits for it"
        if not read.kind & (WRITE | ATOMIC) and write.kind & ATOMIC:
            return (
                f"if {read.label[1]} polls, a wait or an atomic there; if not, a barrier between "
                f"it and {write.label[1]}"
            )
    if wait:
        return (
            f"the {wait[0].removeprefix('an ')} at {wait[1]} does not order them: before {later}, "
            f"wait for a signal that is sent after {site} and a fence()"
        )
    moment = f"waiting for the {name} at {site}" if lasts == UNTIL_WAITED else site
    barrier = "barrier_all(), or quiet() and a signal," if lasts == UNTIL_QUIET else "a barrier"
    if site == later:
        return f"{barrier} between the two ranks' turns at {site}, or bytes of its own for each"
    return f"{barrier} after {moment} and before {later}"


def _within_a_rank(first: Access, second: Access) -> str:
    one, other = first.context.place, second.context.place
    if one.launch is not None and one.launch == other.launch:
        return (
            "a kernel's programs run in any order: give each bytes of its own, order them with "
            'atomics (sem="release" and "acquire"), or use two kernels'
        )
    if one.stream is None:
        return f"the two come from different threads: join the first before {second.label[1]}"
    return _wait_for(one.stream, other.stream, second.label[1])

"""Edits the calling thread's stack of dispatch modes, of which torch only pushes and pops."""

from . import compat


def has(mode: object) -> bool:
    return any(each is mode for each in compat.dispatch_modes())


def put_lowest(mode: object) -> None:
    """Puts the mode beneath all others, or moves it there."""
    _restack([mode], without=mode)


def remove(mode: object) -> None:
    """Takes the mode off the stack, if it is anywhere on it."""
    _restack([], without=mode)


def _restack(lowest: list[object], *, without: object) -> None:
    # An empty stack switches the dispatcher's key off, and the first mode switches it on.
    popped = [compat.pop_dispatch_mode(None) for _ in range(compat.count_dispatch_modes())]
    for mode in (*lowest, *(each for each in reversed(popped) if each is not without)):
        compat.push_dispatch_mode(mode)

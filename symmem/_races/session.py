"""One rank's part in the checks that are open, from the start of the outermost to its end."""

import socket

import torch.distributed as dist

from .._base import _C, errors
from .._bootstrap import tcp
from .._runtime.context import context
from .events import BOUNDARY, UNJUDGED, Reply
from .judging.server import JudgeServer
from .link import JudgeLink
from .recording import calls
from .recording.hooks import Hooks
from .recording.recorder import Recorder

_NAME = "assert_no_races"
_JUDGE = "rank 0, which judges the race check,"
#: The judge keeps the deadline. A rank's own is this much later, for a judge that is stuck.
_JUDGES_GRACE = 10.0


class RaceSession:
    """Making a session is collective, and so are ``enter`` and ``leave``."""

    def __init__(self) -> None:
        world, timeout = context.groups.resolve(None), context.heaps.timeout()
        world.gather(_NAME, b"", timeout)  # Now no rank is left in an earlier check.
        context.peer_monitor.endpoint().reset_ticket_lock()
        sockets: list[socket.socket] = []
        if world.size > 1:
            sockets = tcp.connect_to_rank_0(world, _NAME, timeout)
        if world.rank == 0:
            sockets[:0] = socket.socketpair()
        own, *judges = (JudgeLink(each, timeout + _JUDGES_GRACE) for each in sockets)
        self._server = JudgeServer(judges, timeout) if judges else None
        if self._server:
            self._server.start()
        self._recorder = Recorder(world.rank, world.size, own)
        try:
            self._hooks = Hooks(self._recorder)
        except BaseException:
            self._recorder.close()  # The judge then ends too, and tells the other ranks.
            raise
        #: For each open check, a number below those of its calls.
        self._first_calls: list[int] = []
        #: For each open check, the sites that it ignores, and the races that it has passed over.
        self._ignoring: list[tuple[tuple[str, ...], list[tuple[str, str]]]] = []
        self._failure: tuple[str, str] | None = None

    @property
    def is_over(self) -> bool:
        return not self._first_calls

    @property
    def ignored_sites(self) -> list[str]:
        return [each for sites, _ in self._ignoring for each in sites]

    @property
    def world_has_grown(self) -> bool:
        """Whether the world has gained ranks since the session began."""
        size = dist.get_world_size() if dist.is_initialized() else 1
        return self._recorder.world_has_grown or size > self._recorder.size

    def enter(self, ignore: tuple[str, ...], ignored: list[tuple[str, str]]) -> None:
        """Races at the sites in ``ignore``, here or in nested checks, are added to ``ignored``."""
        if self._first_calls:
            self._meet(starts=True, waits=True)
        self._ignoring.append((ignore, ignored))
        self._first_calls.append(calls.next_number())
        self._hooks.unseen.enter()

    def leave(self, *, waits: bool) -> str:
        """Returns the text of the races, if it waits and there are any."""
        __tracebackhide__ = True
        try:
            self._hooks.works.end_all(self._first_calls.pop())
            for reason in self._hooks.unseen.leave():
                self._recorder.log("unseen", None, reason)
            return self._meet(starts=False, waits=waits)
        finally:
            self._ignoring.pop()
            if self.is_over:
                self._hooks.close()
                self._recorder.close()
                if self._server and waits and not self._failure:
                    self._server.join()

    def disown(self) -> None:
        """Leaves the check in a forked child, whose sockets would hide the parent's death."""
        self._recorder.is_open = False
        for link in (self._recorder.link, *(self._server.links if self._server else ())):
            link.socket.close()
        self._hooks.close()
        self._hooks.unseen.watch_this_child()

    def _meet(self, *, starts: bool, waits: bool) -> str:
        __tracebackhide__ = True
        site = _C.find_site() or "an unknown line"
        ignore = self.ignored_sites
        self._recorder.log(BOUNDARY, None, starts, waits, site, ignore)
        self._recorder.send()
        if not waits:
            return ""
        if self._failure is None:
            self._failure = "SymmemError", "an earlier wait of the race check was interrupted"
            kind, text, passed_over = self._reply()
            self._failure = kind, text
            for _, ignored in self._ignoring:
                ignored += [pair for pair in passed_over if pair not in ignored]
            if kind in ("", "RaceError"):
                self._failure = None
                return text
            if kind == UNJUDGED:
                self._failure = None
                raise errors.SymmemError(text)
        raise getattr(errors, self._failure[0])(self._failure[1])

    def _reply(self) -> Reply:
        replies: list[Reply] = []
        try:
            while not replies:
                replies = self._recorder.link.receive()
        except TimeoutError:
            return "PeerTimeoutError", f"{_JUDGE} did not answer in time", []
        except OSError:
            return "PeerLostError", f"{_JUDGE} has exited", []
        return replies[0]

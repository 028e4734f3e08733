"""The thread of rank 0 that serves the judge."""

import contextlib
import selectors
import threading
import time
import traceback

from ..._base.units import name_ranks
from ..events import Reply
from ..link import JudgeLink
from .judge import Judge

_CHECK_DEADLINE_EVERY = 0.2


class JudgeServer(threading.Thread):
    """The thread owns ``links``, one for each rank. It plays what it has read before it reads more,
    so ranks that are quicker than the judge are slowed, instead of filling its memory.
    """

    def __init__(self, links: list[JudgeLink], timeout: float) -> None:
        super().__init__(name="symmem-race-judge", daemon=True)
        self.links = links
        self._timeout = timeout

    def run(self) -> None:
        with selectors.PollSelector() as selector, contextlib.ExitStack() as owned:
            for rank, link in enumerate(self.links):
                selector.register(owned.enter_context(link.socket), selectors.EVENT_READ, rank)
            try:
                failure = self._serve(selector)
            except Exception:
                failure = "SymmemError", f"the race checker failed:\n{traceback.format_exc()}"
            if failure:
                self._reply([(rank, (*failure, [])) for rank in range(len(self.links))])
                self._drain(selector)

    def _serve(self, selector: selectors.BaseSelector) -> tuple[str, str] | None:
        judge = Judge(len(self.links))
        deadline = None
        while not judge.is_done:
            for key, _ in selector.select(_CHECK_DEADLINE_EVERY):
                try:
                    batches = self.links[key.data].receive()
                except OSError:
                    selector.unregister(key.fileobj)
                    if judge.is_done or judge.has_finished(key.data):
                        continue
                    return "PeerLostError", f"rank {key.data} exited during the race check"
                for events in batches:
                    if replies := judge.hear(key.data, events):
                        self._reply(replies)
                        deadline = None
            if not (awaited := judge.awaited()):
                deadline = None
            elif deadline is None:
                deadline = time.monotonic() + self._timeout
            elif time.monotonic() > deadline:
                return "PeerTimeoutError", (
                    f"{name_ranks(awaited)} did not reach the same point of the race check "
                    f"within {self._timeout:g} s"
                )
        return None

    def _reply(self, replies: list[tuple[int, Reply]]) -> None:
        for rank, reply in reversed(replies):  # Rank 0 may exit as soon as it has its own.
            with contextlib.suppress(OSError):
                self.links[rank].send(reply)

    def _drain(self, selector: selectors.BaseSelector) -> None:
        """Reads on, since closing a socket with unread data would destroy the reply on its way."""
        while selector.get_map():
            for key, _ in selector.select():
                try:
                    self.links[key.data].receive()
                except OSError:
                    selector.unregister(key.fileobj)

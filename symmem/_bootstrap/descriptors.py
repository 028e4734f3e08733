"""Recognizes a shortage of file descriptors, which must not be blamed on a peer or the store."""

import contextlib
import errno
import os

from .._base.errors import BackendUnavailableError

#: A connection takes one descriptor, and looking up a host's name takes another for a moment.
_FOR_A_CONNECTION = 2


def unavailable(error: OSError) -> BackendUnavailableError:
    """The error for a system call that failed while a group was set up."""
    # Sending descriptors fails with ETOOMANYREFS when too many are in flight.
    hint = " (see ulimit -n)" if error.errno in (errno.EMFILE, errno.ETOOMANYREFS) else ""
    return BackendUnavailableError(f"{error}{hint}")


def shortage(needed: int = _FOR_A_CONNECTION) -> BackendUnavailableError | None:
    """The error to raise if this process has fewer descriptors left than are ``needed``."""
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(needed):
                opened.callback(os.close, os.eventfd(0))
        except OSError as error:
            return unavailable(error)
    return None

"""The exceptions. Each is an ErrorKind in csrc/core/error.hpp."""

import sys

import torch


class SymmemError(RuntimeError):
    """The base of every error that symmem raises, apart from ``TypeError``."""


class InvalidArgumentError(SymmemError, ValueError):
    """An argument or a setting has a value that cannot be used. Nothing has changed."""


class AsymmetryError(SymmemError):
    """Ranks disagreed in a collective call, or a peer's part of it failed. They can go on."""


class OutOfMemoryError(SymmemError, torch.OutOfMemoryError):
    """A request exceeds the heap limit or the machine."""


class StaleHandleError(SymmemError):
    """The allocation that a call needs has been released, here or by the awaited peer."""


class InUseError(SymmemError):
    """Something still holds memory that was to be freed. Nothing has changed."""


class PeerTimeoutError(SymmemError):
    """A peer did not answer in time, or gave up waiting."""

    def __init__(self, message: str = "") -> None:
        # Callers of torch.distributed recognise a timeout by that word, between spaces.
        super().__init__(message if " timeout " in message else f"{message} (a timeout error)")


class PeerLostError(SymmemError):
    """A peer has exited, been killed or left the group."""


class BackendUnavailableError(SymmemError):
    """No back end can serve this device, platform or group."""


# Tracebacks and pickles use the public name of each.
for _error in (SymmemError, *SymmemError.__subclasses__()):
    _error.__module__ = "symmem"


def is_ending_in_an_error() -> bool:
    """Tells an exit handler whether the program has failed, and so must not wait for its peers."""
    unhandled = isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt)
    return unhandled or hasattr(sys, "last_value")

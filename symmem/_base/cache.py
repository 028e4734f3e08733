"""The folder in which symmem keeps what it compiles."""

import os
from pathlib import Path

from .errors import BackendUnavailableError


def cache_folder() -> Path:
    if chosen := os.environ.get("SYMMEM_CACHE_DIR", "").strip():
        return Path(os.path.expanduser(chosen))
    shared = os.environ.get("XDG_CACHE_HOME", "")
    home = shared if os.path.isabs(shared) else os.path.expanduser("~/.cache")
    if not os.path.isabs(home):
        raise BackendUnavailableError(
            "this user has no home folder to keep a cache in; set SYMMEM_CACHE_DIR"
        )
    return Path(home, "symmem")

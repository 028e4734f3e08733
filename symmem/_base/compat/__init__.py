"""Every private interface of torch and CPython that symmem uses. No other module calls one.

Each is declared in ``names``, and is looked up at its first use. So a release that drops one breaks
only the feature that needs it, with an error that names the version.
"""

from typing import TYPE_CHECKING, Any

from . import names
from .compiler import *  # noqa: F403
from .eager import *  # noqa: F403
from .losses import *  # noqa: F403
from .names import *  # noqa: F403

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        found = globals()[name] = getattr(names, name)
        return found

"""The environment variables through which a supervisor reaches the processes under it."""

import functools
import importlib
import multiprocessing.context
import multiprocessing.spawn
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .hook.sitecustomize import TorchFinder

#: This variable lists the folder of each supervisor above a process, outermost first.
SUPERVISORS = "SYMMEM_SUPERVISORS"

_HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")
_RANKS_SIDE = "symmem.testing._supervised"


def folders() -> list[Path]:
    """The folder of each supervisor that this process is, or is under."""
    return [Path(each) for each in _entries(os.environ, SUPERVISORS)]


def variables(supervisors: list[Path], others: Mapping[str, str]) -> dict[str, str]:
    """What to add to the environment ``others``, to put a process under these supervisors."""
    path = [_HOOK, *(each for each in _entries(others, "PYTHONPATH") if each != _HOOK)]
    return {
        SUPERVISORS: os.pathsep.join(map(str, supervisors)),
        "PYTHONPATH": os.pathsep.join(path),
    }


def _entries(environment: Mapping[str, str], name: str) -> list[str]:
    return text.split(os.pathsep) if (text := environment.get(name)) else []


def _join(supervisors: list[Path]) -> None:
    """Does what the hook would have done, had this process begun under these supervisors."""
    if supervisors != folders():
        os.environ.update(variables(supervisors, os.environ))
        if "torch" in sys.modules:
            importlib.import_module(_RANKS_SIDE).attach()
        else:
            sys.meta_path.insert(0, TorchFinder())


class _Joining:
    """A fork server's child has the server's environment, but unpickles this before all else."""

    def __reduce__(self) -> tuple[Any, ...]:
        method = getattr(multiprocessing.context.get_spawning_popen(), "method", None)
        return (_join, (folders(),)) if method == "forkserver" and folders() else (tuple, ())


@functools.cache
def pass_on() -> None:
    """From now on, a child is supervised even if it has an environment of its own, or comes from a
    fork server that is older than the supervisor.
    """
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"symmem": _Joining()}
    usual = subprocess.Popen.__init__

    @functools.wraps(usual)
    def start(*arguments: Any, **options: Any) -> None:
        if supervisors := folders():
            given = os.environ if options.get("env") is None else options["env"]
            own = {os.fsdecode(name): os.fsdecode(text) for name, text in given.items()}
            supervisors += map(Path, _entries(own, SUPERVISORS))
            if (wanted := own | variables(list(dict.fromkeys(supervisors)), own)) != own:
                options["env"] = wanted
        usual(*arguments, **options)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]

"""The environment variables through which a supervisor reaches the processes under it."""

import functools
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

#: This variable lists the folder of each supervisor above a process, outermost first.
SUPERVISORS = "SYMMEM_SUPERVISORS"

_HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")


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


@functools.cache
def pass_on() -> None:
    """From now on, a subprocess stays supervised even if it is given an environment of its own."""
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

"""The ``symmem`` command. Each module here is one subcommand, with ``configure`` and ``run``."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from .. import __version__
from .._base.errors import SymmemError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="symmem", description="Symmetric tensors for PyTorch that free themselves safely."
    )
    parser.add_argument("--version", action="version", version=f"symmem {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            found.name.replace("_", "-"), help=summary, description=module.__doc__
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    if "run" not in arguments:
        parser.print_help()
        return 0
    try:
        return int(arguments.run(arguments))
    except (SymmemError, OSError) as error:
        print(f"symmem: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

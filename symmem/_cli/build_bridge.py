"""Compile the bridge that symmem.install() needs, and the "symmem" backend.

Run it while building a container image, so that jobs need no compiler and start at once. It
prints the bridge's path.
"""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-dir",
        type=lambda text: Path(text).expanduser(),
        metavar="FOLDER",
        help="where to put them; jobs then need SYMMEM_CACHE_DIR=FOLDER (default: that variable, "
        "or ~/.cache/symmem)",
    )
    parser.add_argument("--force", action="store_true", help="compile them even if cached")


def run(arguments: argparse.Namespace) -> int:
    from .._torch import build

    bridge = build.library(build.BRIDGE, arguments.cache_dir, force=arguments.force)
    build.library(build.BACKEND, arguments.cache_dir, force=arguments.force)
    print(bridge)
    return 0

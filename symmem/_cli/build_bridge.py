"""Compile the bridge that symmem.install() needs, and the native "symmem" backend.

Run it while building a container image, so that jobs need no compiler and start at once. It
prints the bridge's path.
"""

import argparse
import sys
from pathlib import Path

from .._base import cuda
from .._base.errors import BackendUnavailableError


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

    print(build.library(build.BRIDGE, arguments.cache_dir, force=arguments.force))
    try:
        build.library(build.BACKEND, arguments.cache_dir, force=arguments.force)
        if cuda.cuda_major():
            build.library(build.GPU_BACKEND, arguments.cache_dir, force=arguments.force)
    except BackendUnavailableError as error:  # Jobs still run, as they do without a compiler.
        print(f"symmem: jobs will use the backend's Python adapter: {error}", file=sys.stderr)
    return 0

"""Compile the bridge that symmem.install() needs, and print its path.

Run it while building a container image, so that jobs need no compiler and start at once.
"""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-dir",
        type=lambda text: Path(text).expanduser(),
        metavar="FOLDER",
        help="where to put it; jobs then need SYMMEM_CACHE_DIR=FOLDER (default: that variable, or "
        "~/.cache/symmem)",
    )
    parser.add_argument("--force", action="store_true", help="compile it even if it is cached")


def run(arguments: argparse.Namespace) -> int:
    from .._torch.bridge import build

    print(build.library(arguments.cache_dir, force=arguments.force))
    return 0

"""Tells the user's own code from that of libraries."""

import functools
import os
import re
import sysconfig

import torch

from .._base.extension import PACKAGE

_FOLDERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(PACKAGE, os.path.dirname(torch.__file__) + os.sep, "<frozen"),
)
# A trace may come from another machine, which has other folders.
_INSTALLED = re.compile(r"/(site-packages|dist-packages|lib(64)?/python3\.\d+t?)/")


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """Whether a file, or a ``"file:line"``, is part of Python or of an installed package."""
    return file.startswith(_FOLDERS) or _INSTALLED.search(file) is not None

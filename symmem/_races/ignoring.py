"""The sites whose races a check passes over."""

import os
import re
from collections.abc import Iterable

from .._base.errors import InvalidArgumentError

_SITE = re.compile(r"[^:]*[^:/](:[1-9][0-9]*)?")


def checked_sites(ignore: Iterable[str]) -> tuple[str, ...]:
    if isinstance(ignore, str) or not isinstance(ignore, Iterable):
        raise InvalidArgumentError(f'ignore is {ignore!r}; expected a list, such as ["file.py:12"]')
    sites = tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in ignore)
    for site in sites:
        if not isinstance(site, str) or not _SITE.fullmatch(site):
            raise InvalidArgumentError(
                f'cannot ignore the races at {site!r}; expected "file.py" or "file.py:12"'
            )
    return tuple(map(os.path.normpath, sites))


def is_at(site: str, ignored: str) -> bool:
    """Whether ``ignored`` is the end of the site's path, in whole names, with its line or not."""
    place = site if ":" in ignored else site.rpartition(":")[0]
    return f"/{place}".endswith(f"/{ignored}")

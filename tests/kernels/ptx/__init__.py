"""Inline PTX. Each function `check_*` of the modules `*_cases` runs in ranks."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{each}_cases" for each in ("arithmetic", "memory", "thread", "rank"))
)

import pytest


@pytest.fixture(autouse=True, scope="session")
def _compiled_backend():
    """Builds it first, so that the build counts against no test's deadline."""
    from symmem._torch import build

    build.library(build.BACKEND)

"""What every back end must do, tested once.

To enrol one, describe it with a ``Backend`` and subclass the suite::

    class TestMine(BackendContract):
        @pytest.fixture
        def backend(self):
            return Backend(device="cuda", collective=True, ...)
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("suite", "model", "words", "rows"))
)

from .backend import Backend  # noqa: E402
from .suite import BackendContract  # noqa: E402

__all__ = ["Backend", "BackendContract"]

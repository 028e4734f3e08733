"""The NVSHMEM back end without a GPU: over a double, and against NVIDIA's real libraries."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("rig", "suite", "ops_suite", "device_suite"))
)

import os
from pathlib import Path

import pytest

from .rig import ROOT


@pytest.fixture(scope="session")
def wheels():
    """The folder into which requirements.txt has been installed."""
    folder = Path(os.environ.get("SYMMEM_TEST_NVIDIA") or ROOT / "build" / "nvidia").resolve()
    if not (folder / "nvidia" / "nvshmem").is_dir():
        why = f"needs: pip install --no-deps --target {folder} -r tests/nvshmem/requirements.txt"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
    return folder

import os
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def wheels():
    """The folder into which requirements.txt has been installed."""
    folder = Path(os.environ.get("SYMMEM_TEST_NVIDIA") or ROOT / "build" / "nvidia").resolve()
    if not (folder / "nvidia" / "nvshmem").is_dir():
        requirements = Path(__file__).with_name("requirements.txt")
        why = f"needs: pip install --no-deps --target {folder} -r {requirements}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
    return folder

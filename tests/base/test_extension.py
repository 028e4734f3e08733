import shutil
import subprocess
import sys

from tests.support import ROOT


def test_importing_a_clone_that_was_not_built_says_so(tmp_path):
    shutil.copytree(ROOT / "symmem", tmp_path / "symmem", ignore=shutil.ignore_patterns("*.so"))
    done = subprocess.run(
        [sys.executable, "-c", "import symmem"], cwd=tmp_path, capture_output=True, text=True
    )
    error = done.stderr.splitlines()[-1]
    assert error.startswith(f"ImportError: symmem was imported from {tmp_path.resolve()}/symmem/")
    assert "has not been built" in error
    assert "run from another folder" in error

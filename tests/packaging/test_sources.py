"""The bridge's sources must reach the user's machine."""

import shutil
import subprocess
import sys
import tarfile

import pytest

from symmem._torch import build
from tests.support import ROOT


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in found if "__pycache__" not in path.parts}


def test_the_sdist_is_complete_and_the_wheel_has_the_bridge(tmp_path, monkeypatch):
    pytest.importorskip("setuptools", minversion="77")
    checkout, built = tmp_path / "checkout", tmp_path / "built"
    litter = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    shutil.copytree(ROOT, checkout, ignore=litter)
    # build_py is the step that fills a wheel, all but the extension.
    steps = ["sdist", "-d", tmp_path, "build_py", "-d", built]
    subprocess.run([sys.executable, "setup.py", "-q", *steps], cwd=checkout, check=True)

    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    needed = {"CMakeLists.txt", "setup.py", "pyproject.toml"}
    for folder in ("csrc", "symmem", "tests", "examples", "docs"):
        needed |= {f"{folder}/{name}" for name in files_in(checkout / folder)}
    assert needed - shipped == set()

    monkeypatch.setattr(build, "__file__", str(built / "symmem/_torch/build.py"))
    assert build.sources().is_relative_to(built.resolve())
    for folder in build.SOURCE_FOLDERS:
        assert files_in(build.sources() / folder) == files_in(ROOT / "csrc" / folder) != set()

"""Hands the build of symmem._C to CMake, and ships the sources that depend on torch.

Everything else is in pyproject.toml.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        configure = [
            f"-S{ROOT}",
            f"-B{self.build_temp}",
            "-GNinja",
            "--fresh",  # An earlier build's cache would name the tools of its isolated environment.
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


class BuildWithBridge(build_py):
    """csrc/torch is compiled on the user's machine. An editable install reads it in place."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "symmem", "_torch", "csrc")
            shutil.rmtree(shipped, ignore_errors=True)
            for folder in ("capi", "torch"):
                shutil.copytree(ROOT / "csrc" / folder, shipped / folder)


setup(
    ext_modules=[Extension("symmem._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild, "build_py": BuildWithBridge},
)

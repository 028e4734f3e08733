import re
import subprocess
import sys

import pytest
import torch

import symmem
from symmem._base import compat
from symmem.testing import run_ranks

pytestmark = pytest.mark.every_torch


def test_this_torch_has_every_private_interface():
    absent = set() if torch.version.cuda else {"cuda_raw_stream", "NcclBackend"}
    for name in compat.PATHS.keys() - absent:
        assert getattr(compat, name) is not None
    for path in compat.OVERRIDDEN:
        assert compat.look_up(path) is not None


def test_they_are_found_in_compiled_code_and_while_the_interpreter_exits():
    program = """if True:
        import sys, torch, symmem
        class Owner:
            tensor = symmem.empty(16)
            def __del__(self):
                symmem.free(self.tensor)
                print(self.tensor.numel())
        def step(x):
            symmem.free(symmem.empty(4))
            return x + 1
        if sys.argv[1] == "compiled":
            print(int(torch.compile(step, backend="eager")(torch.tensor(-1))))
        else:
            owner = Owner()
    """
    for when in ("compiled", "at exit"):
        done = subprocess.run([sys.executable, "-c", program, when], capture_output=True, text=True)
        assert done.stdout == "0\n", done.stderr


def test_a_missing_one_breaks_only_its_feature_and_names_the_version():
    def body(rank):
        del torch._C._storage_Use_Count
        tensor = symmem.zeros(4)
        wanted = rf"torch\._C\._storage_Use_Count.*torch {re.escape(torch.__version__)} on Python"
        with pytest.raises(symmem.BackendUnavailableError, match=wanted):
            symmem.free(tensor)
        return symmem.ops.all_reduce(tensor).tolist()

    assert run_ranks(body, 1, backend=None) == [[0] * 4]

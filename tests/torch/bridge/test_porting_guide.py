"""The manual's tables of torch's names, against the installed torch and the kernels that exist."""

import re

import pytest
import torch
import torch.distributed._symmetric_memory as symm_mem
from torch._C._distributed_c10d import _SymmetricMemory

from symmem._torch.bridge import kernels

from .support import ROOT

pytestmark = pytest.mark.every_torch


def table(heading):
    """Each name's status. A row that is not "supported" has to say how or why."""
    section = (ROOT / "docs/api.md").read_text().split(f"\n### {heading}\n")[1].split("\n#")[0]
    statuses = {}
    for row in re.findall(r"^\| `.*", section, re.MULTILINE):
        names, status, note = (cell.strip() for cell in row.strip("|").split("|"))
        assert status in ("supported", "different", "not supported"), row
        assert note or status == "supported", row
        for name in re.findall(r"`(\w+)`", names):
            assert name not in statuses
            statuses[name] = status
    return statuses


def test_it_lists_every_public_name():
    defined = {
        name
        for name, value in vars(symm_mem).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == symm_mem.__name__
    }
    assert (defined | set(symm_mem.__all__)) - set(table("Functions")) == set()


def test_it_lists_every_member_of_the_handle():
    members = {name for name in vars(_SymmetricMemory) if not name.startswith("_")}
    assert members - set(table("Handle members")) == set()


def test_it_lists_every_op_and_claims_those_that_have_a_kernel():
    names = (schema.name for schema in torch._C._jit_get_all_schemas())
    defined = {name.removeprefix("symm_mem::") for name in names if name.startswith("symm_mem::")}
    listed = table("Ops")
    assert defined >= {"one_shot_all_reduce", "fused_all_gather_matmul"}
    assert defined - set(listed) == set()
    claimed = {name for name, status in listed.items() if status != "not supported"}
    assert claimed == {*kernels.KERNELS, "_rendezvous", "_barrier"}

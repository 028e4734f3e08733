"""The table of collectives agrees with what is written by hand around it."""

import inspect

import pytest
import torch

from symmem import _C, ops

TABLE = _C.collectives.TABLE


@pytest.mark.parametrize("call", [call for call, spec in TABLE.items() if spec.in_ops])
def test_a_public_function_has_the_parameters_of_its_row(call):
    spec = TABLE[call]
    expected = [*spec.parameters, "group", *["grad"] * spec.replicates]
    assert list(inspect.signature(getattr(ops, call)).parameters) == expected


@pytest.mark.every_torch
def test_each_collective_of_c10d_is_in_just_one_row():
    """The race check would not see one that is missing."""
    schemas = torch._C._jit_get_all_schemas()
    defined = {each.name[6:] for each in schemas if each.name.startswith("c10d::")}
    listed = [name for spec in TABLE.values() for name in spec.c10d]
    assert len(listed) == len(set(listed))
    assert defined - {*listed, "check_for_nan"} == {"send", "recv_", "recv_any_source_"}


@pytest.mark.parametrize(
    ("call", "by_rank"),
    [
        ("all_reduce", [[0, 1, 2]] * 3),
        ("reduce", [[], [0, 1, 2], []]),
        ("gather_list", [[], [0, 1, 2], []]),
        ("broadcast", [[1], [], [1]]),
        ("scatter_list", [[1]] * 3),
    ],
)
def test_whose_data_each_rank_receives_when_the_root_is_1(call, by_rank):
    assert [list(range(*TABLE[call].sources(rank, 1, 3))) for rank in range(3)] == by_rank

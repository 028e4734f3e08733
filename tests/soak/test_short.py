import pytest

from . import arguments, faults, operations


@pytest.mark.parametrize("strict", [False, True])
def test_random_operations_with_threads_and_the_collector(strict):
    made, checked = operations.soak(10_000, 7, strict=strict)
    assert checked > made > 500


@pytest.mark.parametrize("seed", range(6))
def test_every_survivor_of_a_fault_raises(seed):
    _, outcomes = faults.trial(seed, timeout=1.5)
    assert {answer for answer, _ in outcomes} <= {error.__name__ for error in faults.ANSWERS}


def test_random_arguments_never_crash():
    _, refused = arguments.fuzz(3000, 7)
    assert 1500 < refused < 3000

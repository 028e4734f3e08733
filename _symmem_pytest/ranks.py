"""symmem_ranks: a test's body, run on real ranks."""

import contextlib
import functools
import inspect
import pickle
import sys
from collections.abc import Callable

import cloudpickle
import pytest

import symmem
from _symmem_launch.files import CheckOptions
from symmem.testing import RankError, _rank, run_ranks

from .checks import ItemChecks, options_of, read_marker

#: The verb and the reason if the test skips or xfails, and the races that were passed over.
_Outcome = tuple[tuple[str, str] | None, list[tuple[str, str]]]


def _launcher(
    n: int, backend: str | None = "gloo", strict: bool = False, timeout: float = 60
) -> Callable[..., list[_Outcome]]:
    return functools.partial(
        run_ranks, _on_rank, n, backend=backend, strict=strict, timeout=timeout
    )


def run(item: pytest.Function, marker: pytest.Mark) -> list[tuple[str, str]]:
    """Returns the races that were passed over."""
    launch = read_marker(marker, _launcher)
    if inspect.iscoroutinefunction(item.obj) or inspect.isasyncgenfunction(item.obj):
        pytest.fail("symmem_ranks cannot run an async test", pytrace=False)
    try:
        outcomes = launch(_pickled_call(item), options_of(item))
    except RankError as error:
        # A rank that skips leaves the others waiting, so its reason belongs in the report.
        early = [
            f"\n\nrank {rank} called pytest.{o[0]}: {o[1]}"
            for rank, (o, _) in error.results.items()
            if o
        ]
        raise pytest.fail.Exception(f"{error}{''.join(early)}", pytrace=False) from None
    except (TypeError, symmem.InvalidArgumentError) as error:
        raise pytest.fail.Exception(f"symmem_ranks: {error}", pytrace=False) from None
    for verb, reason in (early for early, _ in outcomes if early):
        getattr(pytest, verb)(reason)
    return outcomes[0][1]


def _pickled_call(item: pytest.Function) -> bytes:
    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    # By value, the test keeps its rewritten asserts, and its module need not be importable. If it
    # uses a global that cannot be copied, the ranks import the module instead.
    module = inspect.getmodule(item.function)
    if module and sys.modules.get(module.__name__) is module:
        already = module.__name__ in cloudpickle.list_registry_pickle_by_value()
        cloudpickle.register_pickle_by_value(module)
        try:
            with contextlib.suppress(Exception):
                return _rank.pickled((item.obj, arguments))
        finally:
            if not already:
                cloudpickle.unregister_pickle_by_value(module)
    for name, value in arguments.items():
        try:
            _rank.pickled(value)
        except Exception as error:
            raise TypeError(f"{name} cannot be sent to the ranks: {error}") from None
    return _rank.pickled((item.obj, arguments))


def _on_rank(rank: int, call: bytes, options: CheckOptions) -> _Outcome:
    test, arguments = pickle.loads(call)
    checks = ItemChecks(options)
    checks.before_body()
    try:
        test(**arguments)
    except BaseException as error:
        checks.note_failure()
        if not isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            raise
        verb = "skip" if isinstance(error, pytest.skip.Exception) else "xfail"
        return (verb, error.msg or ""), []
    checks.after_body()
    instance = getattr(getattr(test, "__self__", None), "__dict__", {})
    checks.finish(instance.clear)
    return None, checks.ignored

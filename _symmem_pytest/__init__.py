"""The pytest plugin's hooks. It lives outside the package, since importing symmem imports torch:
``checks`` and ``ranks`` are imported only for a test that asks for them.
"""

import contextlib
import logging
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .checks import ItemChecks

_MARKERS = (
    'symmem_no_leaks(track="symmetric"): what the test allocates must be released by its end',
    "symmem_allow_leaks: leave the test out of symmem's leak check",
    "symmem_no_races: the ranks must not touch the same symmetric bytes without order",
    "symmem_allow_races: leave the test out of symmem's race check",
    'symmem_limit(size, track="symmetric"): the most that the test may hold, such as "64 MiB"',
    'symmem_ranks(n, backend="gloo", strict=False, timeout=60): run the test on n ranks',
)

_CHECKS: "pytest.StashKey[ItemChecks]" = pytest.StashKey()
_RUNNING: "pytest.StashKey[pytest.Item]" = pytest.StashKey()

Wrapper = Generator[None, Any, None]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("symmem")
    for name, purpose in [
        ("check-leaks", "fail each test that leaves symmetric memory active"),
        ("check-races", "fail each test whose ranks race on symmetric memory"),
        ("stacks", "show each allocation's callers in symmem's reports"),
    ]:
        # The option has no default, which would mask the ini file's setting.
        group.addoption(f"--symmem-{name}", action="store_true", default=None, help=purpose)
        parser.addini(f"symmem_{name.replace('-', '_')}", purpose, type="bool", default=False)
    tracks = "what the leak check tracks: symmetric, or all, which adds ordinary tensors"
    group.addoption("--symmem-track", metavar="WHAT", help=f"{tracks}; it turns the check on")
    parser.addini("symmem_track", tracks, default="symmetric")


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    for name in ("symmem_check_leaks", "symmem_check_races", "symmem_stacks"):
        try:
            setattr(config.option, name, config.getoption(name) or config.getini(name))
        except (ValueError, TypeError, pytest.UsageError) as error:
            raise pytest.UsageError(f"{name} must be true or false: {error}") from None
    _configure_track(config)


def _configure_track(config: pytest.Config) -> None:
    options = config.option
    name, track = "--symmem-track", options.symmem_track
    if track is None:
        try:
            name, track = "symmem_track", config.getini("symmem_track") or "symmetric"
        except TypeError as error:
            raise pytest.UsageError(f"symmem_track must be symmetric or all: {error}") from None
    else:
        options.symmem_check_leaks = True
    options.symmem_track = str(track).strip(" \t\"'").lower()
    if options.symmem_track not in ("symmetric", "all"):
        raise pytest.UsageError(f"{name} must be symmetric or all, not {track!r}")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Wrapper:
    item.config.stash[_RUNNING] = item
    yield


@pytest.hookimpl(tryfirst=True, specname="pytest_fixture_setup")
def pytest_start_before_a_fixture(request: pytest.FixtureRequest) -> None:
    if request.scope == "function":
        _start(request.node)


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Wrapper:
    """A wider fixture is set up in the middle of a test if ``getfixturevalue`` asks for it."""
    item = request.config.stash.get(_RUNNING, None)
    if item is None or _CHECKS not in item.stash or request.scope == "function":
        yield
    else:
        with item.stash[_CHECKS].excusing():
            yield


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    _start(item)
    if not item.get_closest_marker("symmem_ranks"):
        if _CHECKS in item.stash:
            item.stash[_CHECKS].before_body()
    elif type(item).runtest is not pytest.Function.runtest:
        pytest.fail("symmem_ranks works on plain pytest functions and methods only", pytrace=False)


@pytest.hookimpl(trylast=True, specname="pytest_runtest_call")
def pytest_check_the_body(item: pytest.Item) -> None:
    """pytest does not reach this hook if the test has raised."""
    if _CHECKS in item.stash:
        item.stash[_CHECKS].after_body()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if (marker := pyfuncitem.get_closest_marker("symmem_ranks")) is None:
        return None
    from . import ranks

    ranks.run(pyfuncitem, marker)
    return True


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Wrapper:
    outcome = yield
    if _CHECKS in item.stash and (outcome.excinfo or not outcome.get_result().passed):
        item.stash[_CHECKS].note_failure()


def _start(item: pytest.Item) -> None:
    """Starts the test's checks, once wider fixtures are in place. Finalizers run last first, so
    ours follows those of the test's own fixtures, and precedes the wider ones'.
    """
    options = item.config.option
    if _CHECKS in item.stash or not (
        options.symmem_check_leaks
        or options.symmem_check_races
        or options.symmem_stacks
        or item.get_closest_marker("symmem_no_races")
        or item.get_closest_marker("symmem_no_leaks")
        or item.get_closest_marker("symmem_limit")
    ):
        return
    from .checks import CheckOptions, ItemChecks

    checks = ItemChecks(CheckOptions.of(item))
    instance = getattr(getattr(item, "instance", None), "__dict__", {})
    earlier_attributes = set(instance)

    def forget_arguments() -> None:
        """pytest keeps these for a while after the test, which is not the test's doing."""
        arguments = getattr(item, "funcargs", None) or {}
        arguments.update(dict.fromkeys(arguments))
        for name in instance.keys() - earlier_attributes:
            del instance[name]
        for record in _captured_log(item):
            with contextlib.suppress(Exception):  # Its arguments may not fit its message.
                record.msg = record.getMessage()
            record.args = record.exc_info = None

    def finish() -> None:
        del item.stash[_CHECKS]
        checks.finish(forget_arguments)

    item.stash[_CHECKS] = checks
    item.addfinalizer(finish)


def _captured_log(item: pytest.Item) -> Iterator[logging.LogRecord]:
    """pytest stashes a list of records for each phase of the test, under a private key."""
    for stashed in item.stash._storage.values():
        for records in stashed.values() if type(stashed) is dict else ():
            if type(records) is list:
                yield from (each for each in records if isinstance(each, logging.LogRecord))

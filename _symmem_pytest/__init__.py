"""The pytest plugin's hooks. It lives outside the package, since importing symmem imports torch:
``checks`` and ``ranks`` are imported only for a test that asks for them.
"""

import contextlib
import logging
import shlex
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .checks import ItemChecks
    from .children import ChildRanks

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
_CHILDREN: "pytest.StashKey[ChildRanks]" = pytest.StashKey()
#: The pairs of sites of the races that a test has had passed over.
_IGNORED: "pytest.StashKey[set[tuple[str, str]]]" = pytest.StashKey()
#: Whether a marked test has given its checks nothing to look at.
_IDLE: "pytest.StashKey[bool]" = pytest.StashKey()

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
    ignores = "pass over a race in which either access is at file.py or file.py:12"
    group.addoption(
        "--symmem-ignore-race",
        action="append",
        dest="symmem_ignore_races",
        metavar="SITE",
        help=f"{ignores}; it may be repeated",
    )
    parser.addini("symmem_ignore_races", f"{ignores}; a list of such sites", type="linelist")


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    for name in ("symmem_check_leaks", "symmem_check_races", "symmem_stacks"):
        try:
            setattr(config.option, name, config.getoption(name) or config.getini(name))
        except (ValueError, TypeError, pytest.UsageError) as error:
            raise pytest.UsageError(f"{name} must be true or false: {error}") from None
    _configure_track(config)
    _configure_ignored_races(config)


def _words(line: str) -> list[str]:
    """Splits a line of a list. A file that a comment there names must not be taken for a site."""
    words = shlex.shlex(line, posix=True)
    words.whitespace, words.whitespace_split, words.commenters = " \t,[]", True, "#;"
    return list(words)


def _configure_ignored_races(config: pytest.Config) -> None:
    try:
        listed = [site for line in config.getini("symmem_ignore_races") for site in _words(line)]
    except (ValueError, TypeError) as error:
        raise pytest.UsageError(f"symmem_ignore_races must be a list of sites: {error}") from None
    given = config.option.symmem_ignore_races or ()
    sites = [*listed, *(site.strip() for each in given for site in each.split(","))]
    config.option.symmem_ignore_races = sites
    if sites:
        from symmem import SymmemError, testing

        try:
            testing.assert_no_races(ignore=sites)
        except (SymmemError, TypeError) as error:
            raise pytest.UsageError(f"--symmem-ignore-race, symmem_ignore_races: {error}") from None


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    if _checks_every_test(session.config):
        _children(session.config)


def pytest_collection_finish(session: pytest.Session) -> None:
    """An unmarked test may start the workers or the fork server that a marked one will use."""
    if any(map(_is_checked, session.items)):
        _children(session.config)
        from symmem.testing import _supervised

        _supervised.attach()  # The ranks may be forks of this process.


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Wrapper:
    item.config.stash[_RUNNING] = item
    item.stash[_IGNORED] = set()
    _give_orders(item)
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
    if children := item.config.stash.get(_CHILDREN, None):
        children.after_body(item.stash[_IGNORED])
        has_own_ranks = item.get_closest_marker("symmem_ranks")
        if _CHECKS in item.stash and _is_marked(item) and not has_own_ranks:
            item.stash[_IDLE] = item.stash[_CHECKS].is_idle() and not children.has_checked_ranks
            if item.stash[_IDLE]:
                children.refuse_unreached()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    if children := item.config.stash.get(_CHILDREN, None):
        children.after_teardown(item.stash[_IGNORED], is_last=nextitem is None)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if (marker := pyfuncitem.get_closest_marker("symmem_ranks")) is None:
        return None
    from . import ranks

    pyfuncitem.stash[_IGNORED].update(ranks.run(pyfuncitem, marker))
    return True


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Wrapper:
    outcome = yield
    report = None if outcome.excinfo else outcome.get_result()
    if report is None or not report.passed:
        if _CHECKS in item.stash:
            item.stash[_CHECKS].note_failure()
        if children := item.config.stash.get(_CHILDREN, None):
            children.note_failure(is_failure=report is None or report.failed)
    if report and report.when == "teardown" and (ignored := item.stash.get(_IGNORED, None)):
        report.symmem_ignored_races = len(ignored)  # pytest-xdist carries this to its controller.
    if report and report.when == "call" and report.passed and item.stash.get(_IDLE, False):
        report.symmem_is_idle = True


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for some in terminalreporter.stats.values() for report in some]
    if idle := [report.nodeid for report in reports if getattr(report, "symmem_is_idle", False)]:
        terminalreporter.write_line(
            f"symmem: nothing was checked in {len(idle)} marked test{'s' * (len(idle) > 1)}, which "
            f"held no symmetric memory and reached no rank: {', '.join(idle[:3])}"
            + ", ..."
            * (len(idle) > 3),
            yellow=True,
        )
    if count := sum(getattr(report, "symmem_ignored_races", 0) for report in reports):
        terminalreporter.write_line(f"symmem: ignored {count} race{'s' * (count > 1)}")


def _checks_every_test(config: pytest.Config) -> bool:
    option = config.option
    return bool(option.symmem_check_leaks or option.symmem_check_races or option.symmem_stacks)


def _is_marked(item: pytest.Item) -> bool:
    markers = ("symmem_no_races", "symmem_no_leaks", "symmem_limit")
    return any(map(item.get_closest_marker, markers))


def _is_checked(item: pytest.Item) -> bool:
    return _checks_every_test(item.config) or _is_marked(item)


def _children(config: pytest.Config) -> "ChildRanks":
    if _CHILDREN not in config.stash:
        from .children import ChildRanks

        config.stash[_CHILDREN] = ChildRanks()
        config.add_cleanup(config.stash[_CHILDREN].close)
    return config.stash[_CHILDREN]


def _give_orders(item: pytest.Item) -> None:
    if _is_checked(item):
        children = _children(item.config)
        from .checks import orders_for

        children.begin(item.nodeid, orders_for(item))
    elif _CHILDREN in item.config.stash:
        item.config.stash[_CHILDREN].begin(item.nodeid, None)


def _start(item: pytest.Item) -> None:
    """Starts the test's checks, once wider fixtures are in place. Finalizers run last first, so
    ours follows those of the test's own fixtures, and precedes the wider ones'.
    """
    if _CHECKS in item.stash or not _is_checked(item):
        return
    from .checks import ItemChecks, options_of

    _give_orders(item)  # A fixture may have added a marker.
    checks = ItemChecks(options_of(item))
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
        item.stash[_IGNORED].update(checks.ignored)
        checks.finish(forget_arguments)

    item.stash[_CHECKS] = checks
    item.addfinalizer(finish)


def _captured_log(item: pytest.Item) -> Iterator[logging.LogRecord]:
    """pytest stashes a list of records for each phase of the test, under a private key."""
    for stashed in item.stash._storage.values():
        for records in stashed.values() if type(stashed) is dict else ():
            if type(records) is list:
                yield from (each for each in records if isinstance(each, logging.LogRecord))

"""The pytest plugin, as loaded through its entry point."""

import gc
import os
import sys
from xml.etree import ElementTree

import pytest

from tests.support.ranks import torchrun

pytest_plugins = ["pytester"]

LEAKS = """
    import unittest
    import pytest, torch, symmem
    from symmem.testing import expect_persistent

    symmem._runtime.settling.SECONDS = 0
    CACHE = []

    @pytest.fixture(scope="session")
    def wide():
        return symmem.empty(1)

    @pytest.fixture(scope="module")
    def late():
        return [symmem.empty(2)]

    @pytest.fixture
    def narrow():
        tensor = symmem.empty(3)
        yield tensor
        CACHE.append(symmem.empty(0))
        CACHE.pop()

    @pytest.fixture
    def careless():
        yield
        CACHE.append(symmem.empty(4))

    def test_fixtures(narrow, wide, request):
        request.getfixturevalue("late")

    def test_leaks():
        CACHE.append(symmem.empty(5))

    def test_after_a_leak(narrow):
        local = symmem.empty(6)

    def test_fixture_leaks(careless):
        pass

    def test_persistent():
        with expect_persistent():
            CACHE.append(symmem.empty(7))

    def test_fails():
        local = symmem.empty(8)
        assert len(local) == 0

    def test_skips():
        CACHE.append(symmem.empty(9))
        pytest.skip()

    def test_raises():
        local = symmem.empty(10)
        with pytest.raises(ValueError) as info:
            symmem.free(local[1:])

    def test_cycle():
        cycle = [symmem.empty(11)]
        cycle.append(cycle)

    @pytest.mark.symmem_allow_leaks
    def test_allowed():
        CACHE.append(symmem.empty(12))

    class TestCase(unittest.TestCase):
        def setUp(self):
            self.buffer = symmem.empty(13)

        def test_attribute(self):
            pass

    def test_last_leaks_into_a_wider_fixture(late):
        late.append(symmem.empty(14))
"""


@pytest.fixture(autouse=True)
def _tidy(monkeypatch, impatient):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    yield
    # What an inner run leaked on purpose must not reach this process's other tests.
    for name in ("last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    for each in gc.get_objects():
        if type(each) is dict and type(each.get("CACHE")) is list:
            each["CACHE"].clear()
    gc.collect()


def problems(junit_file):
    """Each test's failures and errors, as the JUnit report has them."""
    found = {}
    for case in ElementTree.parse(junit_file).iter("testcase"):
        for problem in [*case.iter("failure"), *case.iter("error")]:
            found.setdefault(case.get("name"), []).append(problem.text)
    return found


def run(pytester, *arguments):
    result = pytester.runpytest("--junitxml=junit.xml", "--strict-markers", *arguments)
    return result, problems(pytester.path / "junit.xml")


def assert_blames_the_right_tests(found):
    assert "LeakError" not in "".join(found.pop("test_fails"))
    expected = {
        "test_leaks": ("float32[5]", "held by global CACHE["),
        "test_fixture_leaks": ("float32[4]", "held by global CACHE["),
        "test_cycle": ("float32[11]", "held by a reference cycle"),
        "test_last_leaks_into_a_wider_fixture": ("float32[14]", "cached_result[0][1]"),
    }
    assert found.keys() == expected.keys()
    for name, words in expected.items():
        (report,) = found[name]
        assert report.startswith("LeakError: 1 symmetric allocation still active")
        assert all(word in report for word in words), report


@pytest.mark.slow
def test_the_option_blames_the_right_tests_under_xdist(pytester):
    pytester.makepyfile(LEAKS)
    result = pytester.runpytest_subprocess("-n2", "--symmem-check-leaks", "--junitxml=junit.xml")
    result.assert_outcomes(passed=10, failed=1, skipped=1, errors=4)
    assert_blames_the_right_tests(problems(pytester.path / "junit.xml"))


@pytest.mark.slow
def test_the_ini_setting_does_the_same_under_torchrun(pytester):
    pytester.makeini("[pytest]\nsymmem_check_leaks = yes")
    pytester.makepyfile(
        test_leaks=LEAKS,
        test_launched="""
            import pytest, torch.distributed as dist, symmem

            @pytest.fixture(scope="module")
            def world():
                dist.init_process_group("gloo")
                yield
                dist.destroy_process_group()

            def test_collective(world):
                tensor = symmem.full((4,), 1.0)
                dist.all_reduce(tensor)
                assert symmem.ops.all_reduce(tensor)[0] == 4
        """,
        launch="""
            import os, pytest
            pytest.main(["-p", "no:cacheprovider", f"--junitxml=junit{os.environ['RANK']}.xml"])
        """,
    )
    assert torchrun(2, "launch.py").count("1 failed, 11 passed, 1 skipped, 4 errors") == 2
    for rank in range(2):
        assert_blames_the_right_tests(problems(pytester.path / f"junit{rank}.xml"))


def test_a_suite_that_does_not_use_it_pays_nothing(pytester):
    pytester.makepyfile("""
        import gc, sys

        def test_plain(tmp_path, request):
            assert request.config.pluginmanager.has_plugin("symmem")
            assert not {"torch", "symmem", "cloudpickle"} & sys.modules.keys()
            assert gc.isenabled()
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_malformed_setting(pytester):
    pytester.makeini("[pytest]\nsymmem_check_leaks = perhaps")
    result = pytester.runpytest()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*symmem_check_leaks must be true or false*perhaps*"])


@pytest.mark.parametrize(
    ("ini", "options", "blamed"),
    [
        ("", ["--symmem-track= All"], {"test_plain", "test_marked"}),
        ("symmem_track = ALL", ["--symmem-check-leaks"], {"test_plain", "test_marked"}),
        ("symmem_track = all", [], {"test_marked"}),
        ("symmem_track = all", ["--symmem-track=symmetric"], set()),
    ],
)
def test_what_the_suite_tracks(pytester, ini, options, blamed):
    pytester.makeini(f"[pytest]\n{ini}")
    pytester.makepyfile("""
        import pytest, torch, symmem

        symmem._runtime.settling.SECONDS = 0
        CACHE = []

        def test_plain():
            CACHE.append(torch.ones(1))

        @pytest.mark.symmem_no_leaks
        def test_marked():
            CACHE.append(torch.ones(1))

        @pytest.mark.symmem_no_leaks(track="symmetric")
        def test_narrowed():
            CACHE.append(torch.ones(1))
    """)
    assert run(pytester, *options)[1].keys() == blamed
    result = pytester.runpytest("--symmem-track=cuda")
    result.stderr.fnmatch_lines(["*--symmem-track must be symmetric or all, not 'cuda'"])


def test_markers(pytester):
    pytester.makepyfile("""
        import pytest, torch, symmem

        symmem._runtime.settling.SECONDS = 0
        CACHE = []

        def helper(size):
            return symmem.empty(size)

        @pytest.fixture(scope="module")
        def wide():
            return symmem.empty(10_000)

        def test_unmarked():
            CACHE.append(symmem.empty(10_000))

        @pytest.mark.symmem_no_leaks
        def test_marked():
            CACHE.extend([helper(1), torch.ones(2)])

        @pytest.mark.symmem_no_leaks(track="all")
        def test_ordinary():
            CACHE.append(torch.ones(2))

        @pytest.mark.symmem_limit("4 KiB")
        def test_at_the_limit(request):
            request.getfixturevalue("wide")
            symmem.empty(1024)

        @pytest.mark.symmem_limit("4 kib")
        def test_over_the_limit(wide):
            symmem.empty(7)
            both = symmem.empty(1024), symmem.empty(1)

        @pytest.mark.symmem_limit(100, track="all")
        def test_ordinary_limit():
            torch.ones(26)

        @pytest.mark.symmem_limit("lots")
        def test_bad_size():
            pass

        @pytest.mark.symmem_limit
        def test_no_size():
            pass
    """)
    _, found = run(pytester, "--symmem-stacks")
    expected = {
        "test_marked": ["1 symmetric allocation still active", "called from"],
        "test_ordinary": ["1 ordinary tensor still active"],
        "test_over_the_limit": ["limit is 4.0 KiB", "(4 bytes more)", "float32[1024]"],
        "test_ordinary_limit": ["the limit is 100 B, but the test held 104 B"],
        "test_bad_size": ["symmem_limit: size is 'lots'"],
        "test_no_size": ["symmem_limit: missing a required argument: 'size'"],
    }
    assert found.keys() == expected.keys()
    for name, words in expected.items():
        (report,) = found[name]
        assert all(word in report for word in words), report
    assert "float32[7]" not in found["test_over_the_limit"][0]
    assert gc.isenabled()


def test_ranks(pytester):
    pytester.makepyfile("""
        import threading, unittest
        import pytest, torch.distributed as dist, symmem

        CACHE = []
        LOCK = threading.Lock()

        @pytest.mark.symmem_ranks(3, strict=True)
        @pytest.mark.parametrize("value", [2.0])
        def test_passes(value, tmp_path):
            assert symmem.ops.all_reduce(symmem.full((1,), value)).item() == 6
            assert tmp_path.is_dir()

        @pytest.mark.symmem_ranks(2)
        def test_both_fail():
            assert dist.get_rank() + 10 == 5

        @pytest.mark.symmem_ranks(2)
        @pytest.mark.symmem_no_leaks
        @pytest.mark.symmem_limit(400)
        def test_checks_run_on_the_ranks():
            CACHE.append(symmem.empty(100 + dist.get_rank()))

        @pytest.mark.symmem_ranks(1)
        class TestClass:
            def test_skips(self):
                pytest.skip("not today")

            def test_with_a_global_that_cannot_be_copied(self):
                assert dist.is_initialized() and not LOCK.locked()

        @pytest.fixture
        def lock():
            return LOCK

        @pytest.mark.symmem_ranks(2)
        def test_fixture_stays_behind(lock):
            pass

        @pytest.mark.symmem_ranks(0)
        def test_no_ranks():
            pass

        @pytest.mark.symmem_ranks(2)
        class TestCase(unittest.TestCase):
            def test_unsupported(self):
                pass
    """)
    result, found = run(pytester)
    result.assert_outcomes(passed=2, failed=5, skipped=1)
    (report,) = found["test_both_fail"]
    assert report.startswith("2 of 2 ranks failed")
    assert "assert (0 + 10) == 5" in report
    assert "assert (1 + 10) == 5" in report
    first, second = found["test_checks_run_on_the_ranks"][0].split("--- rank 1 ---")
    assert "held by global CACHE[0]" in first
    assert "the limit is 400 B, but the test held 404 B" in second
    assert "lock cannot be sent to the ranks" in found["test_fixture_stays_behind"][0]
    assert "symmem_ranks: world_size is 0" in found["test_no_ranks"][0]
    assert "plain pytest functions" in found["test_unsupported"][0]


RACES = """
    import pytest, torch.distributed as dist, symmem

    def race(rank=None):
        tensor = symmem.zeros(1)
        symmem.rendezvous(tensor).get_buffer(0, (1,), tensor.dtype).add_(1)

    @pytest.mark.symmem_ranks(2)
    def test_unmarked():
        race()

    @pytest.mark.symmem_ranks(2)
    @pytest.mark.symmem_no_races
    def test_marked():
        race()

    @pytest.mark.symmem_ranks(2)
    @pytest.mark.symmem_allow_races
    def test_allowed():
        race()

    def test_that_starts_ranks():
        symmem.testing.run_ranks(lambda rank: race(), 2)

    @pytest.mark.symmem_no_races
    @pytest.mark.symmem_no_leaks(track="all")
    def test_alone():
        race()

    @pytest.mark.symmem_no_races
    def test_skips():
        pytest.skip("not today")

    @pytest.fixture
    def fake_world():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        yield
        dist.destroy_process_group()

    def test_without_real_peers(fake_world):
        dist.barrier()

    @pytest.mark.symmem_no_races(True)
    def test_bad_marker():
        pass
"""


@pytest.mark.parametrize("how", ["marker", "option", "ini"])
def test_races(pytester, how):
    pytester.makepyfile(RACES.replace("lambda rank: race()", "lambda rank, race=race: race()"))
    if how == "ini":
        pytester.makeini("[pytest]\nsymmem_check_races = True")
    result, found = run(pytester, *["--symmem-check-races"] * (how == "option"))
    racy = {"test_marked"} | (
        set() if how == "marker" else {"test_unmarked", "test_that_starts_ranks"}
    )
    assert {name for name, texts in found.items() if "RaceError: 1 race" in "".join(texts)} == racy
    assert "symmem_no_races: too many positional arguments" in found["test_bad_marker"][0]
    assert result.parseoutcomes()["passed"] == 6 - len(racy)


def test_what_pytests_log_capture_holds_is_no_leak(pytester):
    pytester.makepyfile("""
        import logging, symmem

        def test_logs():
            logging.getLogger("a").warning("got %s", symmem.zeros(2))
    """)
    run(pytester, "--symmem-check-leaks")[0].assert_outcomes(passed=1)

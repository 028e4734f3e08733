import pytest


def pytest_generate_tests(metafunc):
    """A test that asks for `form` runs with the native backend, and with the Python adapter."""
    if "form" in metafunc.fixturenames:
        metafunc.parametrize("form", ["native", "adapter"], indirect=True)


@pytest.fixture
def form(request, monkeypatch, tmp_path):
    if request.param == "adapter":
        monkeypatch.setenv("CXX", "no-such-compiler")
        monkeypatch.setenv("SYMMEM_CACHE_DIR", str(tmp_path))
    return request.param


@pytest.fixture(autouse=True, scope="session")
def _compiled_backend():
    """Or a backend that failed to compile would leave every test to the adapter."""
    from symmem._torch import build

    build.library(build.BACKEND)

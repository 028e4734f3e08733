from datetime import timedelta

import pytest

import symmem
from symmem._base import machine
from symmem._base.units import parse_bytes, parse_seconds, parse_switch


def test_values_are_read_as_people_type_them():
    sizes = {"4096": 4096, "4GiB": 4 << 30, " 512 mb ": 512_000_000, "1.5 k": 1536, "2Gi": 2 << 30}
    sizes |= {"1_000 Bytes": 1000, "1e6": 10**6, 1e9: 10**9, "4\N{NO-BREAK SPACE}KiB": 4096}
    assert {text: parse_bytes(text, "x") for text in sizes} == sizes
    times = {"30": 30, "500 MS": 0.5, "2min": 120, 0.25: 0.25, timedelta(hours=1): 3600}
    assert {text: parse_seconds(text, "x") for text in times} == times
    switches = {" True": True, "on": True, 1: True, "NO": False, "0": False, False: False}
    assert {text: parse_switch(text, "x") for text in switches} == switches


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("SYMMEM_HEAP_LIMIT", text)
        for text in ["lots", "-1", "0", "1,5 GB", "4 GiBs", "1" * 200 + "x"]
    ]
    + [("SYMMEM_TIMEOUT", text) for text in ["soon", "nan", "inf", "0", "5 GB"]]
    + [("SYMMEM_STRICT", "maybe")],
)
def test_a_malformed_variable_is_named_and_changes_nothing(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(symmem.InvalidArgumentError, match=variable):
        symmem.empty(1)
    monkeypatch.setenv(variable, " ")
    assert symmem.empty(1).numel() == 1


def test_arguments_beat_the_environment_and_cannot_change_later(monkeypatch):
    monkeypatch.setenv("SYMMEM_HEAP_LIMIT", "1 MiB")
    with pytest.raises(symmem.OutOfMemoryError, match=r"1\.0 MiB"):
        symmem.empty(1 << 20)
    symmem.finalize()
    symmem.init(heap_limit="8 MiB", timeout=5)
    symmem.init(heap_limit=8 << 20)
    symmem.init()
    assert symmem.empty(1 << 20).nbytes == 4 << 20
    for other in ({"heap_limit": "9 MiB"}, {"timeout": 6}, {"strict": True}):
        with pytest.raises(symmem.InvalidArgumentError, match="already running"):
            symmem.init(**other)
    with pytest.raises(TypeError, match="timeout"):
        symmem.init(timeout=[5])


def test_a_limit_above_the_machine_does_not_hide_the_machine():
    symmem.init(heap_limit="1000 TB")
    with pytest.raises(symmem.OutOfMemoryError, match="this process may use"):
        symmem.empty(machine.usable_memory())


def test_the_tightest_control_group_is_the_default_limit(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("5000000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    assert machine.usable_memory(tmp_path, tmp_path) == 5_000_000
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory/memory.limit_in_bytes").write_text("4000000\n")
    (tmp_path / "cgroup").write_text("3:cpu:/\n4:memory:/docker/abc\n")
    assert machine.usable_memory(tmp_path, tmp_path) == 4_000_000


def test_back_ends_by_device():
    assert [symmem.get_backend(device) for device in ("cpu", "meta", "?", 1.5)] == [
        "HOST",
        *[None] * 3,
    ]
    assert (symmem.get_backend("cuda") == "NVSHMEM") == symmem.is_nvshmem_available()
    symmem.set_backend("nvshmem")
    symmem.enable_symm_mem_for_group("0")
    assert symmem.get_backend("cpu") == "HOST"

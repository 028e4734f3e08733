"""assert_no_leaks(track="all") finds a tensor however it was made, and blames only the user."""

import copy
import importlib
import inspect
import pickle
import sys
import threading
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from symmem._runtime import settling
from symmem.testing import LeakError, assert_no_leaks, expect_persistent, run_ranks

pytestmark = [pytest.mark.usefixtures("impatient"), pytest.mark.every_torch]


def on_another_thread(make):
    made = []
    thread = threading.Thread(target=lambda: made.append(make()))
    thread.start()
    thread.join()
    return made.pop()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_way_to_make_a_tensor():
    older, kept = torch.ones(1, requires_grad=True), []
    on_another_thread(lambda: older.sum().backward())  # Python has yet to see its gradient.

    def make_all():
        # Each is twice the one before, so the total says which were found.
        return [
            copy.deepcopy(torch.ones(1, dtype=torch.uint8)),
            pickle.loads(pickle.dumps(torch.ones(1, dtype=torch.int16))),
            torch.frombuffer(bytearray(4), dtype=torch.uint8),
            torch.from_dlpack(np.ones(1)),
            torch.UntypedStorage(16),
            on_another_thread(lambda: torch.ones(8)),
            torch.ones(4, dtype=torch.float64).to_sparse(),
            torch.ones(1, 7, dtype=torch.float64).to_sparse_csr(),
        ]

    with pytest.raises(LeakError) as caught, assert_no_leaks(track="all"):
        kept += make_all()
    assert (
        str(caught.value).splitlines()[1].startswith("  311 B in 11 allocations held by local kept")
    )

    with assert_no_leaks(track="all", ignore=(ignored := [])):
        kept += [older.grad[:], older.detach(), torch.empty(0, dtype=torch.int16).set_(kept[4])]
        ignored += [each for each in make_all() if isinstance(each, torch.Tensor)]
        with expect_persistent():
            kept += make_all()


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_tensors_that_cannot_be_read_do_not_upset_a_check():
    from torch._subclasses.fake_tensor import FakeTensorMode

    odd = [nn.LazyLinear(2), torch.ones(1, device="meta")]
    torch.func.vmap(lambda x: odd.append(x) or x)(torch.ones(2, 2))
    with FakeTensorMode():
        odd.append(torch.ones(1))
    with pytest.raises(LeakError, match=r"held by local odd\[0\]\.weight"):
        assert_no_leaks(track="all")(lambda: odd[0].weight.materialize((2, 2)))()


def test_a_modules_constants_are_no_leak(tmp_path, monkeypatch):
    (tmp_path / "with_constants.py").write_text("import torch\nTABLE = [torch.ones(1)]")
    monkeypatch.syspath_prepend(tmp_path)

    @assert_no_leaks(track="all")
    def body():
        importlib.import_module("with_constants").TABLE.append(torch.ones(2))

    with pytest.raises(LeakError, match=r"^1 ordinary tensor still active \(8 B\)"):
        body()
    del sys.modules["with_constants"]


def test_a_librarys_cycle_is_no_leak_but_the_users_is():
    library = {"inspect": inspect}
    source = "def wrap(): frame = inspect.currentframe()\ndef tie(x): x.call = lambda: x"
    exec(compile(source, "/anywhere/site-packages/library.py", "exec"), library)

    class Stage:
        pass

    def fail(tensor):
        raise ValueError

    def body():
        local = torch.ones(1000)
        library["wrap"]()  # Its frame refers to itself, and to this one.
        tied = nn.Linear(50, 50)
        library["tie"](tied)
        del local, tied

    def plant(ones):
        stage, plain, both = Stage(), types.SimpleNamespace(), nn.Linear(1, 1, bias=False)
        stage.tensor = ones(2)
        stage.clip = torch.utils.data.Subset(stage, [])  # By way of a library's object.
        plain.tensor, plain.owner = ones(4), plain
        library["tie"](both)
        both.owners = [both]

    def keep_the_error(tensor):
        try:
            fail(tensor)
        except ValueError as error:
            saved = error  # noqa: F841

    def pinned():
        local = torch.ones(1000)
        body()
        return len(local)

    with pytest.raises(LeakError) as caught, assert_no_leaks(track="all"):  # noqa: PT012
        pinned()
        plant(torch.ones)
        keep_the_error(torch.ones(8))
    heading, *holders = str(caught.value).splitlines()[:5]
    assert heading == "4 ordinary tensors still active (60 B):"
    assert [line.partition("a reference cycle through ")[2].split(".")[-1] for line in holders] == [
        "a finished call of keep_the_error()",
        "a SimpleNamespace",
        "Stage",
        "a Linear",
    ]


@pytest.mark.slow
def test_the_first_training_in_a_process_is_clean():
    def rank_main(rank):
        settling.SECONDS = 10

        def train(model):
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            for _ in range(2):
                model(torch.ones(2, 8)).sum().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()

        def shard():
            from torch.distributed.fsdp import fully_shard

            return fully_shard(nn.Sequential(fully_shard(nn.Linear(8, 8)), nn.Linear(8, 8)))

        assert "torch._dynamo" not in sys.modules
        with assert_no_leaks(track="all"):
            train(nn.Linear(8, 8))
            train(nn.parallel.DistributedDataParallel(nn.Linear(8, 8)))
            train(shard())

    run_ranks(rank_main, 2, backend="symmem")


def test_cycles_that_python_and_mock_make_are_no_leak_but_one_through_ctx_is():
    def body(keeps_output):
        weight = torch.ones(3)

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                scaled = x * weight
                ctx.kept = scaled if keeps_output else None
                return scaled

        class Local(nn.Module):
            def __init__(self):
                super().__init__()
                self.size = len(weight)

        mock.MagicMock()(Scale.apply(torch.ones(Local().size, requires_grad=True)).detach())

    with assert_no_leaks(track="all"):
        body(False)
    with pytest.raises(LeakError, match="cycle through a ScaleBackward"):
        assert_no_leaks(track="all")(body)(True)


@pytest.mark.slow
@pytest.mark.with_dynamo
def test_what_only_compiled_code_holds_is_no_leak():
    def rank_main(rank):
        settling.SECONDS, kept = 0, []

        def body():
            model = nn.Linear(8, 8)
            optimizer = torch.optim.Adam(model.parameters())
            scaled = torch.compile(
                lambda x: model(x) * 2 * torch.tensor([3.0]), backend="aot_eager"
            )
            scaled(torch.ones(8)).sum().backward()
            torch.compile(optimizer.step, backend="eager")()
            kept.append(optimizer.state[model.bias]["exp_avg"])

        with pytest.raises(LeakError, match=r"^1 ordinary tensor still active \(32 B\)"):
            assert_no_leaks(track="all")(body)()

    run_ranks(rank_main, 1, backend=None, timeout=200)

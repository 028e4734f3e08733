import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._base import compat
from symmem.testing import assert_no_races, run_ranks

pytestmark = pytest.mark.every_torch


def test_this_torch_has_every_private_interface():
    absent = set() if torch.version.cuda else {"cuda_raw_stream", "NcclBackend"}
    for name in compat.PATHS.keys() - absent:
        assert compat.exists(name), name
    for path in compat.OVERRIDDEN:
        assert compat.look_up(path) is not None


def test_they_are_found_in_compiled_code_and_while_the_interpreter_exits():
    program = """if True:
        import sys, torch, symmem
        class Owner:
            tensor = symmem.empty(16)
            def __del__(self):
                symmem.free(self.tensor)
                print(self.tensor.numel())
        def step(x):
            symmem.free(symmem.empty(4))
            return x + 1
        if sys.argv[1] == "compiled":
            print(int(torch.compile(step, backend="eager")(torch.tensor(-1))))
        else:
            owner = Owner()
    """
    for when in ("compiled", "at exit"):
        done = subprocess.run([sys.executable, "-c", program, when], capture_output=True, text=True)
        assert done.stdout == "0\n", done.stderr


def test_a_missing_one_breaks_only_its_feature_and_names_the_version():
    def body(rank):
        del torch._C._storage_Use_Count
        tensor = symmem.zeros(4)
        wanted = rf"torch\._C\._storage_Use_Count.*torch {re.escape(torch.__version__)} on Python"
        with pytest.raises(symmem.BackendUnavailableError, match=wanted):
            symmem.free(tensor)
        return symmem.ops.all_reduce(tensor).tolist()

    assert run_ranks(body, 1, backend=None) == [[0] * 4]


def steps_that_need(*steps):
    """By each private name: the first of these steps of without_names.py that fails without it."""
    program = Path(__file__).with_name("without_names.py")
    done = subprocess.run([sys.executable, program, *steps], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    failures = json.loads(done.stdout)
    for name, (_, error) in failures.items():
        assert f"needs {compat.PATHS.get(name)}_gone, which torch {torch.__version__} " in error
    return {name: step for name, (step, _) in failures.items()}


def test_allocation_and_the_leak_checks_need_only_these_names():
    needed = {
        "start": ["dlpack_exchange_api"],
        "allocate": [],
        "check_leaks": [
            *("TensorBase", "FunctionBase", "_view_base", "is_view", "frames_by_thread"),
            *("without_torch_dispatch", "without_torch_function", "count_unwaited_works"),
        ],
        "check_ordinary_leaks": [
            *("TorchDispatchMode", "dispatch_modes", "push_dispatch_mode", "pop_dispatch_mode"),
            *("DispatchKey", "_exclude_key", "_storage_pointer", "_storage_use_count"),
            *("sparse_indices", "sparse_values"),
        ],
    }
    assert steps_that_need(*needed) == {name: step for step in needed for name in needed[step]}


@pytest.mark.slow
def test_without_any_name_other_programs_are_traced_and_ours_keep_their_order_or_raise():
    ours = "compile_in_order", "functionalize_in_order"
    needing = steps_that_need("start", "trace_another_program", *ours)
    assert [name for name in needing if needing[name] not in ours] == ["dlpack_exchange_api"]
    hooks = {"dynamo", "make_fx", "compile_graph", "prepare_to_trace", "end_functionalize"}
    marks = {"_set_strategy", "_disabled_mark", "_constant_mark", "_register_effect"}
    assert hooks | marks <= needing.keys()


def refused_for(word):
    wanted = rf"needs \S*{word}\S*, which torch {re.escape(torch.__version__)} "
    return pytest.raises(RuntimeError, match=wanted)  # Dynamo wraps what a hook raises.


@pytest.mark.parametrize(
    ("first", "second"), [("heap", "graph"), ("graph", "heap"), ("graph", "operator")]
)
def test_a_tracer_that_cannot_be_followed_is_refused_beside_symmetric_memory(first, second):
    def body(rank):
        from torch.fx.experimental.proxy_tensor import make_fx

        del torch.library.Library._register_effectful_op
        vars(compat.names).pop("_register_effect")
        compat.keep_in_order(symmem._torch.operators.library, "all_reduce")
        steps = {
            "heap": lambda: symmem.empty(4),
            "graph": lambda: make_fx(lambda x: x + 1)(torch.ones(1)),
            "operator": lambda: make_fx(lambda: symmem.empty(4), tracing_mode="fake")(),
        }
        steps[first]()
        with refused_for("_register_effectful_op"):
            steps[second]()

    run_ranks(body, 1, backend=None)


@pytest.mark.with_dynamo
def test_a_race_check_that_cannot_replace_inductor_raises():
    def body(rank):
        compiled = torch.compile(lambda x: x + 1)
        compat.PATHS["_inner_backend"] += "_gone"
        with refused_for("_torchdynamo_orig_backend"), assert_no_races():
            compiled(torch.ones(1))
        compat.PATHS["choose_callback"] += "_gone"
        compat.place_of.cache_clear()
        with refused_for("_callback_from_stance"), assert_no_races():
            pass
        assert not symmem._runtime.context.context.observers
        for thread in threading.enumerate():
            if thread.name.startswith("symmem-race"):
                thread.join(10)
                assert not thread.is_alive(), thread.name

    run_ranks(body, 1, backend=None)


@pytest.mark.with_dynamo
def test_a_buffer_of_inductors_is_refused_if_its_line_cannot_be_replaced():
    def body(rank):
        from torch._inductor import ir
        from torch._inductor.codegen import wrapper

        del wrapper.AllocateLine._codegen_comm_buffer
        compat.replace_comm_buffer_line(print)
        plain = ir.FlexibleLayout(torch.device("cpu"), torch.float32, [4])
        with refused_for("_codegen_comm_buffer"):
            ir.CommBufferLayout(plain, ir.CommBufferType.SYMM_MEM, "0")

    run_ranks(body, 1, backend=None)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="operators register no such arguments")
def test_an_operators_symmetric_arguments_are_not_taken_to_be_none(monkeypatch):
    entry = torch._library.simple_registry.singleton.find("aten::add")
    assert compat.symmetric_inputs_of(torch.ops.aten.add) == []
    monkeypatch.delattr(entry, "symm_mem_args")
    with refused_for("symm_mem_args"):
        compat.symmetric_inputs_of(torch.ops.aten.add)


def test_a_checkpoints_policy_is_not_put_where_torch_no_longer_looks(monkeypatch):
    module = torch.fx.symbolic_trace(torch.nn.ReLU())
    compat.never_recompute(module, bool)
    monkeypatch.setattr(compat.names, "_checkpoints", json)
    with refused_for("_checkpoint_context_fn"):
        compat.never_recompute(module, bool)


def lose(name):
    compat.PATHS[name] += "_gone"
    for module in (compat, compat.names):
        vars(module).pop(name, None)


def test_without_a_thread_pools_size_only_its_tasks_collectives_raise():
    def body(rank):
        lose("max_workers_of")
        with ThreadPoolExecutor(2) as pool:
            assert pool.submit(pow, 2, 3).result() == 8
            with refused_for("_max_workers"):
                pool.submit(dist.all_reduce, torch.ones(1)).result()
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert run_ranks(body, 2, backend="symmem") == [2, 2]


def test_a_result_does_not_go_into_a_views_copy_when_its_backend_cannot_be_found():
    def body(rank):
        lose("backend_of")
        with refused_for("_get_backend"):
            dist.group.WORLD.allreduce([torch.tensor([1j]).conj()]).wait()

    run_ranks(body, 1, backend="symmem")

"""A program that tries symmem without each private name in turn, and prints what happened as JSON.

It imports torch once, and forks before it imports symmem. A name is lost as it is in a release that
renames it: torch still works, but nothing is at the path that symmem has declared.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import sys
from pathlib import Path

import torch

after_import = runpy.run_path(Path(__file__).parents[2] / "symmem/_base/imports.py")["after_import"]
NAMES = "symmem._base.compat.names"


def start():
    global symmem
    import symmem


def allocate():
    tensors = [symmem.empty(4), symmem.zeros(4), symmem.full([4], 2.0)]
    assert tensors[2].tolist() == [2] * 4
    assert symmem.num_active_allocations() == 3


def reports(track, make, holder="kept"):
    with symmem.testing.assert_no_leaks(track=track):
        make()
    kept = []
    try:
        with symmem.testing.assert_no_leaks(track=track):
            kept.append(make())
    except symmem.testing.LeakError as error:
        return holder in str(error)
    return False


def check_leaks():
    symmem._runtime.settling.SECONDS = 0
    assert reports("symmetric", lambda: symmem.empty(4))


def check_ordinary_leaks():
    assert reports("all", lambda: torch.ones(4).to_sparse())


def write_a_part(tensor):
    tensor[:1] += 1


def functionalized(function):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(torch.func.functionalize(function))(torch.zeros(2))


def trace_another_program():
    tensor = torch.zeros(2)
    torch.compile(write_a_part, backend="eager")(tensor)
    functionalized(write_a_part)
    assert tensor.tolist() == [1, 0]


def shared():
    tensor = symmem.zeros(2)
    symmem.rendezvous(tensor)
    return tensor


def compile_in_order():
    tensor = shared()
    # It must run as it was traced, so what the backend returns is never called.
    torch.compile(write_a_part, backend=lambda *_: lambda *_: ())(tensor)
    assert tensor.tolist() == [1, 0]


def functionalize_in_order():
    def reduce(tensor):
        return torch.ops.symmem.all_reduce(tensor)

    tensor = shared()
    graph = functionalized(reduce)
    try:
        graph(tensor)
    except symmem.SymmemError as error:
        if "would not keep their accesses in order" not in str(error):
            raise
    else:
        raise AssertionError("a shared tensor was not refused")


class Paths(dict):
    """Notes which names are asked for."""

    def __init__(self, paths, lost):
        super().__init__({n: f"{path}_gone" if n in lost else path for n, path in paths.items()})
        self.asked = set()

    def __getitem__(self, name):
        self.asked.add(name)
        return super().__getitem__(name)


def attempt(steps, lost):
    """The first step that fails, and its error."""

    def lose():
        sys.modules[NAMES].PATHS = paths[0] = Paths(sys.modules[NAMES].PATHS, lost)

    paths, failure = [None], None
    after_import(NAMES, lose)
    for step in steps:
        try:
            globals()[step]()
        except Exception as error:
            failure = step, f"{type(error).__name__}: {error}"
            break
    unasked = sorted(paths[0].keys() - paths[0].asked)
    return failure, sorted(paths[0].asked), unasked, list(sys.modules)


def in_a_child(steps, lost):
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with open(write, "w") as pipe:
                json.dump(attempt(steps, lost), pipe)
        finally:
            os._exit(0)
    os.close(write)
    with open(read) as pipe:
        result = json.load(pipe)
    os.waitpid(child, 0)
    return result


def main(*steps):
    if "compile_in_order" in steps:
        trace_another_program()  # So Dynamo is older than symmem, and each child is quicker.
        torch.compiler.reset()
    failure, asked, unasked, modules = in_a_child(steps, [])
    assert failure is None, failure
    for name in modules:
        if not name.startswith("symmem"):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    gc.freeze()
    # The steps never ask for the other names, so one run without them all covers each.
    trials = {name: [name] for name in asked} | {"the others": unasked}
    failures = {name: in_a_child(steps, lost)[0] for name, lost in trials.items()}
    print(json.dumps({name: failure for name, failure in failures.items() if failure}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Private interfaces, fork handlers and imports from C++ each have one place, or none."""

import ast
import re

import pytest

from tests.support import ROOT

SOURCES = sorted((ROOT / "symmem").rglob("*.py"))
NATIVE = sorted(path for path in (ROOT / "csrc").rglob("*") if path.is_file())


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    """The attributes and methods that a module's own classes have."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def foreign_private_names(source, ours):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            if is_private(node.attr) and node.attr not in ours:
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for each in node.names:
                path = f"{getattr(node, 'module', '')}.{each.name}".strip(".")
                if any(map(is_private, path.split("."))):
                    yield path
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name):
                yield name


def test_only_compat_names_private_interfaces():
    ours = {name for path in SOURCES for name in defined_in(ast.parse(path.read_text()))}
    ours.add("_exit")  # os._exit is public, despite its name.
    found = {
        path.name: names
        for path in SOURCES
        if (names := list(foreign_private_names(path.read_text(), ours)))
    }
    assert list(found) == ["compat.py"], found


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.Graph()",
        "sys._getframe()",
        "tensor._is_view()",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch import _C",
        "getattr(storage, '_cdata')",
    ],
)
def test_a_planted_private_name_is_caught(line):
    assert list(foreign_private_names(line, {"_native"}))


def files_with(pattern, paths):
    return [path.name for path in paths for _ in re.findall(pattern, path.read_text())]


def test_each_language_has_one_fork_handler_and_python_one_for_the_exit():
    assert files_with(r"register_at_fork", SOURCES) == ["context.py"]
    assert files_with(r"atexit\.register", SOURCES) == ["context.py"]
    assert files_with(r"pthread_atfork", NATIVE) == ["process.cpp"]


def test_native_code_imports_no_module():
    assert files_with(r"module_?::import|PyImport_", NATIVE) == []

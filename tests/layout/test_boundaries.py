"""Private interfaces, fork handlers and imports from C++ each have one place, or none."""

import ast
import re

import pytest

from tests.support import ROOT

PACKAGES = ("symmem", "_symmem_launch", "_symmem_pytest")
SOURCES = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
NATIVE = sorted(path for path in (ROOT / "csrc").rglob("*") if path.is_file())

#: Our own, used from outside their classes; os._exit and NamedTuple._replace, which are public; and
#: two of pytest's.
NOT_FOREIGN = {
    "_native",
    "_communicator",
    "_finish",
    "_is_open",
    "_of_torch",
    "_exit",
    "_replace",
    "_fixtureinfo",
    "_storage",
}
BY_NAME = r"(getattr|hasattr|import_module|__import__|resolve_name)$"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            own = ast.unparse(node.value) == "self" or node.attr in NOT_FOREIGN
            if is_private(node.attr) and not own:
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for each in node.names:
                path = f"{getattr(node, 'module', '')}.{each.name}".strip(".")
                if not path.startswith(PACKAGES) and any(map(is_private, path.split("."))):
                    yield path
        elif isinstance(node, ast.Call) and re.search(BY_NAME, ast.unparse(node.func)):
            for name in (each.value for each in node.args if isinstance(each, ast.Constant)):
                if any(map(is_private, str(name).split("."))):
                    yield name


def test_only_compat_uses_private_interfaces():
    found = {
        path.relative_to(ROOT).as_posix(): names
        for path in SOURCES
        if (names := list(foreign_private_names(path.read_text())))
    }
    elsewhere = [path for path in found if not path.startswith("symmem/_base/compat/")]
    assert elsewhere == ["symmem/_emulate/compat.py", "symmem/triton/_interpreter/compat.py"], found


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.Graph()",
        "sys._getframe()",
        "tensor._is_view()",
        "c10d._world.pg_map",
        "super()._get_backend(device)",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch import _C",
        "getattr(storage, '_cdata')",
        "importlib.import_module('torch._dynamo')",
    ],
)
def test_a_planted_private_name_is_caught(line):
    assert list(foreign_private_names(line))


def files_with(pattern, paths):
    return [path.name for path in paths for _ in re.findall(pattern, path.read_text())]


def test_each_language_has_one_fork_handler_and_python_one_for_the_exit():
    assert files_with(r"register_at_fork", SOURCES) == ["context.py"]
    assert files_with(r"atexit\.register", SOURCES) == ["context.py"]
    assert files_with(r"pthread_atfork", NATIVE) == ["process.cpp"]


def test_native_code_imports_no_module():
    assert files_with(r"module_?::import|PyImport_", NATIVE) == []

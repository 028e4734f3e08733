"""Pins every public name, argument and flag: programs written against them must keep working.

Lines may be added to surface.txt, and optional parameters to a line; nothing may be taken away.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import symmem
from symmem import _cli


def signature(function):
    found = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=plain, return_annotation=found.empty))


def describe_class(name, kind):
    yield f"class {name}({', '.join(base.__name__ for base in kind.__bases__)})"
    if dataclasses.is_dataclass(kind):
        yield from (
            f"{name}.{each.name}" for each in dataclasses.fields(kind) if each.name[0] != "_"
        )
    if kind is symmem.MemPool:  # The only one that users construct.
        yield f"{name}{signature(kind)}"
    for member, value in sorted(vars(kind).items()):
        if inspect.isfunction(value) and member[0] != "_":
            yield f"{name}.{member}{signature(value)}"
        elif isinstance(value, property) and member[0] != "_":
            yield f"{name}.{member}"


def public_names(module):
    """symmem.triton is imported only on request, so `import *` must not have it."""
    return [name for name in dir(module) if name[0].isalpha() and name != "triton"]


def triton_surface(rank):
    """In a rank, since importing Triton fixes whether it interprets."""
    module = importlib.import_module("symmem.triton")
    assert module.__all__ == public_names(module)
    values = {name: getattr(module, name) for name in module.__all__}
    return [
        f"symmem.triton.{name}"
        + (f" = {value.value}" if name.isupper() else signature(getattr(value, "fn", value)))
        for name, value in values.items()
    ]


def surface():
    for module in (symmem, symmem.ops, symmem.testing):
        assert sorted(module.__all__) == public_names(module)
        for name in sorted(module.__all__):
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from describe_class(full_name, value)
            elif not inspect.ismodule(value):
                yield f"{full_name}{signature(value)}"
    yield from symmem.testing.run_ranks(triton_surface, 1, backend=None)[0]
    for command in pkgutil.iter_modules(_cli.__path__):
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"symmem._cli.{command.name}").configure(parser)
        flags = [
            flag for action in parser._actions for flag in action.option_strings or [action.dest]
        ]
        yield f"$ symmem {command.name.replace('_', '-')} {' '.join(flags)}"


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_only_ops_testing_and_triton_are_public_modules():
    root = Path(symmem.__file__).parent
    files = [path.relative_to(root).with_suffix("").parts for path in root.rglob("*.py")]
    modules = {".".join(parts).removesuffix(".__init__") for parts in files}
    public = {name for name in modules if "._" not in f".{name}"}
    assert public == {"ops", "testing", "triton"}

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


def surface():
    for module in (symmem, symmem.ops, symmem.testing):
        assert sorted(module.__all__) == [name for name in dir(module) if name[0].isalpha()]
        for name in sorted(module.__all__):
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from describe_class(full_name, value)
            elif not inspect.ismodule(value):
                yield f"{full_name}{signature(value)}"
    for command in pkgutil.iter_modules(_cli.__path__):
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"symmem._cli.{command.name}").configure(parser)
        flags = [
            flag for action in parser._actions for flag in action.option_strings or [action.dest]
        ]
        yield f"$ symmem {command.name.replace('_', '-')} {' '.join(flags)}"


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_only_ops_and_testing_are_public_modules():
    modules = [each.name for each in pkgutil.walk_packages(symmem.__path__, "symmem.")]
    assert [name for name in modules if "._" not in name] == ["symmem.ops", "symmem.testing"]

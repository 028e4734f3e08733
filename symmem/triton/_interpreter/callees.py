"""Lets a kernel call Triton's builtins by whatever name it has for them.

Triton's interpreter replaces the attributes of ``triton.language`` while a kernel runs. That misses
``from triton.language.math import rsqrt``, all of ``triton.language.extra``, and a user's own
builtins. So each call in a kernel looks up what it should run.
"""

import ast
from typing import Any

import triton.language as tl
from triton.language.extra.cuda import libdevice

from . import compat, trees

#: These functions are empty. Triton's compiler puts those of the GPU's vendor in their place.
_STUBS = "triton.language.extra.libdevice"
_REPLACED = (tl.core.__name__, tl.math.__name__)
_LOOPS = (tl.range, tl.static_range)


def resolve(function: Any) -> Any:
    if isinstance(function, tl.constexpr):
        function = function.value
    module = getattr(function, "__module__", None)
    if module == _STUBS:
        function = getattr(libdevice, function.__name__)
    elif module in _REPLACED and (tl.core.is_builtin(function) or function in _LOOPS):
        function = getattr(tl, function.__qualname__, function)
    return compat.with_semantic(function) if tl.core.is_builtin(function) else function


#: A rewritten kernel calls these by name.
GLOBALS = {"symmem_callee": resolve}


def rewrite(tree: ast.AST) -> None:
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Call):
            node.func = trees.call("symmem_callee", node.func)

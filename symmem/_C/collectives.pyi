# csrc/capi/collectives.hpp describes the table, and csrc/bindings/calls/collectives.cpp the rules.
import enum
from typing import Any, final

from . import Group

class Form(enum.Enum):
    NONE = ...
    ONE = ...
    PIECES = ...
    ROWS = ...
    COUNTED = ...
    LIST = ...

@final
class CollectiveSpec:
    name: str
    outputs: Form
    inputs: Form
    in_ops: bool
    in_place: bool
    replicates: bool
    only_the_root_gives: bool
    c10d: list[str]
    #: The names that the collective has among out, tensor, splits, root and op, in that order.
    parameters: list[str]
    def sources(self, rank: int, root: int, ranks: int, /) -> tuple[int, int]: ...

TABLE: dict[str, CollectiveSpec]
GRADS: tuple[str | None, ...]

class OperandRules(enum.Enum):
    OPS = ...
    TRACED = ...
    ANY_CPU_TENSOR = ...

# Both return the rows received if the collective has splits, and otherwise None.
def run(
    key: str,
    group: Group,
    arguments: tuple[object, ...],
    rules: OperandRules,
    timeout: float | None = None,
) -> Any: ...
def run_in_ops(key: str, group: Any, grad: Any, /, *arguments: Any) -> Any: ...

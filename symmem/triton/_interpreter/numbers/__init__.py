"""Makes Triton's interpreter compute as a GPU does with *narrow* floats, those of 16 and 8 bits.

The interpreter keeps bfloat16 and the 8-bit floats as unsigned integers, and by itself it does
integer arithmetic on them. The GPU that is followed here is sm_90, as Triton compiles for it.
"""

import triton.language as tl

from .. import compat
from . import elementwise, folds, libdevice, logic, products, scalars


def install() -> None:
    """Installs the overrides, for every interpreted kernel of the process from now on."""
    compat.override_builder({**elementwise.OVERRIDES, **products.OVERRIDES, **libdevice.OVERRIDES})
    compat.skip_overflow_checks()
    compat.override_folds(folds.REDUCTIONS, folds.SCANS)
    compat.override_in_kernels(tl.tensor, elementwise.TENSOR_OVERRIDES)
    compat.override_in_kernels(tl.constexpr, scalars.CONSTANT_OVERRIDES)
    compat.override_arguments(scalars.annotate, scalars.to_kernel_value)
    compat.override_source(scalars.rewrite, scalars.GLOBALS)
    compat.override_source(logic.Rewriter().visit, logic.GLOBALS)

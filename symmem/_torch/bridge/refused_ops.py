"""The CUDA ops of ``torch.ops.symm_mem`` that cannot run on symmem's memory.

Their kernels call NVSHMEM's device library, whose state in torch's module is filled in only by
torch's own NVSHMEM back end. Under ``install("cuda")`` that never starts, so the state is zeros.
"""

import functools
import warnings
from typing import NoReturn

import torch

from ..._base.errors import BackendUnavailableError
from .kernels import KERNELS, no_gradients, traced_forms

NAMES = (
    "all_to_all_vdev",
    "all_to_all_vdev_2d",
    "all_to_all_vdev_2d_offset",
    "multi_root_tile_reduce",
    "tile_reduce",
)


def _refuse(name: str, *_arguments: object, **_keywords: object) -> NoReturn:
    raise BackendUnavailableError(
        f"torch.ops.symm_mem.{name} needs torch's own NVSHMEM back end, which "
        'symmem.install("cuda") has replaced; use symmem.ops, or do not install on CUDA'
    )


@functools.cache  # Dropping a Library withdraws its kernels.
def register() -> torch.library.Library:
    library = torch.library.Library("symm_mem", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in NAMES:
            if hasattr(torch.ops.symm_mem, name):
                library.impl(name, functools.partial(_refuse, name), "CUDA")
    no_gradients.register(library, KERNELS, "AutogradCUDA")
    traced_forms.keep_from_compilers(KERNELS)
    return library

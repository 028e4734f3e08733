"""The ``"symmem"`` backend of torch.distributed. Importing this registers it.

Calls run in the native engine. torch reaches it through the c10d backend in csrc/torch, which
``native`` loads. The ``communicator`` is what it needs from Python, and ``gpu`` adds CUDA tensors.
"""

from typing import Any

import torch.distributed as dist

from ..._base import compat, cuda
from ..._base.errors import BackendUnavailableError
from ..._bootstrap import gloo
from ..._runtime.groups import BACKEND
from . import lazy_views, native
from .communicator import Communicator
from .gpu import GpuGroup


def create(options: Any, backend_options: object) -> Any:
    """``init_process_group`` and ``new_group`` call this on every rank of the new group."""
    backends = compat.backends_being_created()
    devices = {device for device, name in backends.items() if name == BACKEND}
    if unsupported := devices - {"cpu", "cuda"}:
        raise BackendUnavailableError(
            f"the {BACKEND} backend takes CPU and CUDA tensors, not {min(unsupported)}"
        )
    if "cuda" in devices and (why := cuda.problem()):
        raise BackendUnavailableError(f'"cuda:{BACKEND}" cannot be used: {why}. {cuda.EMULATE}')
    # torch has the option from 2.14.
    connect = not getattr(options, "enable_reconfigure", False)
    if "cuda" in devices and not connect:
        raise BackendUnavailableError(
            f'enable_reconfigure is for CPU tensors, not "cuda:{BACKEND}"'
        )
    communicator = Communicator.create(
        options.store,
        options.group_rank,
        list(options.global_ranks_in_group or range(options.group_size)),
        options.timeout.total_seconds(),
        connect=connect,
    )
    try:
        module, gpu = native.load_on_all_ranks(communicator) if connect else native.load(), None
        lazy_views.register()
        compat.let_backend_options_be_copied()
        if "cuda" in devices:
            gpu = GpuGroup(
                communicator, options.store, options.group_id, "cpu" in devices, backend_options
            )
        return module.create(communicator, gpu)
    except BaseException:
        communicator.abort()
        raise


def register() -> None:
    """Registers the backend. It is also an entry point, so a program need not import symmem."""
    dist.Backend.register_backend(BACKEND, create, True, ["cpu"])


gloo.set_loader(native.load_together)
register()

"""Puts symmem under ``torch.distributed._symmetric_memory``. Nothing else in symmem needs this."""

import functools

from ..._base import imports
from ..._base.devices import DeviceLike

__all__ = ["install"]


def install(device: DeviceLike = "cpu") -> None:
    """Makes symmem the allocator behind ``torch.distributed._symmetric_memory`` for a device type.

    On the CPU it also supplies the kernels of ``torch.ops.symm_mem``. Call it before that module's
    first use. It is local, lasts as long as the process, and may be repeated. The first call for
    each build of torch compiles a small library, unless ``symmem build-bridge`` has.

    From then on, kernels under Triton's interpreter get bounds and deadlines if they reach
    symmetric memory, and compute with 16- and 8-bit floats as a GPU does. Triton is neither needed
    nor imported.

    Raises:
        BackendUnavailableError: if the device has no back end, the library cannot be built, or
            torch is already using another allocator.
    """
    from . import loader

    loader.install(device)
    _take_over_tritons_interpreter()


@functools.cache
def _take_over_tritons_interpreter() -> None:
    """Imports ``symmem.triton``, which guards kernels and mends floats, once Triton has loaded."""

    def take_over() -> None:
        from ... import triton  # noqa: F401

    imports.after_tritons_interpreter(take_over)

"""Puts symmem under ``torch.distributed._symmetric_memory``. Nothing else in symmem needs this."""

from ..._base.devices import DeviceLike

__all__ = ["install"]


def install(device: DeviceLike = "cpu") -> None:
    """Makes symmem the allocator behind ``torch.distributed._symmetric_memory`` for a device type.

    On the CPU it also supplies the kernels of ``torch.ops.symm_mem``. Call it before that module's
    first use. It is local, lasts as long as the process, and may be repeated. The first call for
    each build of torch compiles a small library, unless ``symmem build-bridge`` has.

    Raises:
        BackendUnavailableError: if the device has no back end, the library cannot be built, or
            torch is already using another allocator.
    """
    from . import loader

    loader.install(device)
